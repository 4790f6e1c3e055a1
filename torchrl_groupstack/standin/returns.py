"""Yardsticks for learning: what a fixed policy earns in a scene."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin.ledger import Ledger
from torchrl_groupstack.standin.local import LocalEnvironment
from torchrl_groupstack.standin.scene import Actions, Scene, best_allowed

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple

Policy = Callable[[str, list[np.ndarray], np.ndarray | None], Actions]


def mean_returns(
    scene: str | Scene,
    policy: str | Policy = "random",
    *,
    steps: int = 500,
    seed: int = 0,
    **options: Any,
) -> dict[str, float]:
    """Play a scene in this process, and give each behaviour's mean return.

    A return is what an agent earned in a finished episode, plus what its group earned in that
    time and while the agent lay dead.

    Args:
        scene: A scene or its name.
        policy: `"random"` (legal actions), `"scripted"`, or a function. It gets a behaviour's
            name, one array for each sensor and the flat mask (True is forbidden, and None means
            no branches). It returns continuous `[n, c]` and discrete `[n, b]` actions.
        steps: How many messages to answer.
        seed: Seeds the game and the random policy.
        **options: The scene's own options.

    Examples:
        >>> random, scripted = mean_returns("ball"), mean_returns("ball", "scripted")
        >>> scripted["3DBall?team=0"] > 4 * random["3DBall?team=0"]
        True
    """
    env = LocalEnvironment(scene, seed=seed, **options)
    if not isinstance(env.game.source, Scene):
        raise LayoutError("A recording ignores actions, so it has no returns. Pass a scene.")
    if isinstance(policy, str):
        known = {"random": random_policy(env, seed), "scripted": env.game.source.scripted}
        if policy not in known:
            raise LayoutError(f"There is no policy {policy!r}. Choose from {list(known)}.")
        policy = known[policy]
    env.reset()
    for _ in range(steps):
        act(env, policy)
        env.step()
    if not env.ledger.episodes:
        raise LayoutError(f"No episode ended in {steps} steps. Pass more steps.")
    return _means(env.ledger)


def act(env: Any, policy: Policy) -> None:
    """Set the actions of every agent that an mlagents-envs env is asking for."""
    for name in env.behavior_specs:
        if len(decisions := env.get_steps(name)[0]):
            forbidden = decisions.action_mask and np.concatenate(decisions.action_mask, axis=1)
            env.set_actions(name, ActionTuple(*policy(name, decisions.obs, forbidden)))


def random_policy(env: Any, seed: int) -> Policy:
    rng = np.random.default_rng([seed % 2**32, 3])

    def choose(name: str, observations: list[np.ndarray], forbidden: np.ndarray | None) -> Actions:
        spec, count = env.behavior_specs[name].action_spec, len(observations[0])
        scores = rng.random((count, sum(spec.discrete_branches)))
        continuous = rng.uniform(-1, 1, (count, spec.continuous_size))
        return continuous, best_allowed(scores, spec.discrete_branches, forbidden)

    return choose


def _means(ledger: Ledger) -> dict[str, float]:
    missed: dict[int, float] = defaultdict(float)
    for payment in ledger.payments:
        for agent_id in payment.absent:
            missed[agent_id] += payment.amount
    returns = defaultdict(list)
    # Backwards, since only an id's last episode can have ended in death.
    for episode in reversed(ledger.episodes):
        total = episode.reward + episode.group_reward + missed.pop(episode.agent_id, 0.0)
        returns[episode.behavior].append(total)
    return {name: float(np.mean(returns[name])) for name in sorted(returns)}

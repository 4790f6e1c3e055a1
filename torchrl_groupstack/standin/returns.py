"""Yardsticks for learning: what a fixed policy earns in a scene."""

from collections import defaultdict
from typing import Any

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.ledger import Ledger
from torchrl_groupstack.standin.policies import Lineup, PolicyChoices
from torchrl_groupstack.standin.scene import Scene


def mean_returns(
    scene: str | Scene,
    policy: PolicyChoices = "random",
    *,
    steps: int = 500,
    seed: int = 0,
    deterministic: bool = False,
    **options: Any,
) -> dict[str, float]:
    """Play a scene in this process, and give each behaviour's mean return.

    A return is what an agent earned in a finished episode, plus what its group earned in that
    time and while the agent lay dead.

    Args:
        scene: A scene or its name.
        policy: `"random"` (legal actions), `"scripted"`, an `.onnx` file or a function; or a dict
            of these by behaviour name, with or without the team. A function gets a behaviour's
            name, one array for each sensor and the flat mask (True is forbidden, and None means
            no branches). It returns continuous `[n, c]` and discrete `[n, b]` actions.
        steps: How many messages to answer.
        seed: Seeds the game and the random policy.
        deterministic: Take a model's deterministic actions, where by default Unity samples.
        **options: The scene's own options.

    Examples:
        >>> random, scripted = mean_returns("ball"), mean_returns("ball", "scripted")
        >>> scripted["3DBall?team=0"] > 4 * random["3DBall?team=0"]
        True
        >>> match = mean_returns("soccer", {"Soccer?team=0": "scripted", "Soccer": "random"})
        >>> match["Soccer?team=0"] == -match["Soccer?team=1"] > 0.5
        True
    """
    lineup = Lineup(scene, policy, seed, deterministic, **{"ledger": True, **options})
    for _ in range(steps):
        lineup.step(lineup.choose())
    lineup.check_names()
    if not lineup.runtime.ledger.episodes:
        raise OptionError(f"No episode ended in {steps} steps. Pass more steps.")
    return _means(lineup.runtime.ledger)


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

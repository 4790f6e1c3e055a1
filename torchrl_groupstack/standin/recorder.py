"""Records a policy's play as one of Unity's demonstration files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin import wire
from torchrl_groupstack.standin.messages import Behavior, at_least
from torchrl_groupstack.standin.policies import Lineup, PolicyChoices
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.unity.game import TerminalSteps
from torchrl_groupstack.unity.link import schema
from torchrl_groupstack.unity.link.recordings import HEADER_BYTES

# Recording gives up after this many messages in which none of its episodes ended.
PATIENCE = 2_000


def record_demo(
    scene: str | Scene,
    path: str | os.PathLike,
    policy: PolicyChoices = "scripted",
    *,
    behavior: str | None = None,
    episodes: int = 50,
    seed: int = 0,
    **options: Any,
) -> None:
    """Play a scene in this process, and write whole episodes of one behaviour as a `.demo` file.

    As in a file from Unity's package 3, each row holds the action of the decision before it, and
    an uncompressed image is declared CHW but written in HWC order.

    Args:
        scene: A scene or its name.
        path: The file to write.
        policy: As for `mean_returns`.
        behavior: The behaviour to record, with or without its team. By default, the first.
        episodes: How many episodes to record. They are the first to begin.
        seed: Seeds the game and a random policy.
        **options: The scene's own options.

    Examples:
        >>> import os, tempfile
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     record_demo("ball", os.path.join(folder, "ball.demo"), episodes=2)
        ...     replay = LocalEnvironment(os.path.join(folder, "ball.demo"))
        >>> replay.reset()
        >>> list(replay.behavior_specs)
        ['3DBall?team=0']
    """
    at_least(1, episodes=episodes)
    if "package_version" in options:
        raise OptionError("A demonstration is written as by package 3. Drop package_version.")
    lineup = Lineup(scene, policy, seed, False, **options)
    recorded = lineup.find(behavior)
    pairs, reward = _play(lineup, recorded, episodes)
    lineup.check_names()
    header = schema.DemonstrationMeta(
        api_version=1,
        demonstration_name="Stand-in",
        number_steps=len(pairs),
        number_episodes=episodes,
        mean_reward=reward / episodes,
    )
    parts = [header.SerializeToString(), wire.brain(recorded), *pairs]
    first, *rest = (wire.varint(len(part)) + part for part in parts)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(first.ljust(HEADER_BYTES, b"\0") + b"".join(rest))


def _play(lineup: Lineup, behavior: Behavior, count: int) -> tuple[list[bytes], float]:
    """Give the pairs of row and action, episode after episode, and the sum of their rewards."""
    episodes: list[list[bytes]] = []
    playing: dict[int, tuple[list[bytes], bytes]] = {}  # each agent's episode, and last action
    idle = _action(np.zeros(behavior.continuous), np.zeros(len(behavior.branches), int))
    reward, waited = 0.0, 0
    while waited < PATIENCE:
        waited += 1
        chosen = lineup.choose()
        for rows in reversed(lineup.message.steps.get(behavior, ())):  # Endings come first.
            infos = wire.agent_infos(behavior, replace(rows, obs=behavior.as_package_3(rows.obs)))
            is_ending = isinstance(rows, TerminalSteps)
            for index, agent_id in enumerate(rows.agent_id.tolist()):
                if agent_id in playing:
                    episode, before = playing.pop(agent_id)
                elif not is_ending and len(episodes) < count:
                    episode, before = [], idle
                    episodes.append(episode)
                else:
                    continue
                episode.append(wire.nested(1, infos[index]) + wire.nested(2, before))
                reward += rows.reward.item(index)
                if is_ending:
                    waited = 0
                else:
                    continuous, discrete = chosen[behavior.name]
                    playing[agent_id] = episode, _action(continuous[index], discrete[index])
        if len(episodes) == count and not playing:
            return [pair for episode in episodes for pair in episode], reward
        lineup.step(chosen)
    raise OptionError(
        f"No episode of {behavior.name!r} ended in {PATIENCE} steps. Give it a max_step."
    )


def _action(continuous: np.ndarray, discrete: np.ndarray) -> bytes:
    action = schema.AgentAction(
        continuous_actions=continuous.tolist(), discrete_actions=discrete.tolist()
    )
    return action.SerializeToString()

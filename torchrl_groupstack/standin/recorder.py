"""Records a policy's play as one of Unity's demonstration files."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin import wire
from torchrl_groupstack.standin.messages import Behavior, Rows
from torchrl_groupstack.standin.policies import Lineup, PolicyChoices
from torchrl_groupstack.standin.replay import DEMO_HEADER
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.unity.link import schema

# Recording gives up after this many messages in which none of its episodes ended.
PATIENCE = 2_000


class RecordedRow(NamedTuple):
    """One row, and the action that answered it. An ending has none."""

    row: Rows
    action: bytes | None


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
    if not isinstance(episodes, int) or episodes < 1:
        raise OptionError(f"Cannot record episodes={episodes!r}. Pass a positive integer.")
    if "package_version" in options:
        raise OptionError("A demonstration is written as by package 3. Drop package_version.")
    lineup = Lineup(scene, policy, seed, False, **options)
    known = lineup.scene.academy.behaviors
    named = [b for b in known if behavior in (None, b.name, b.name.partition("?team=")[0])]
    if not named:
        raise OptionError(f"There is no behaviour {behavior!r} in {[b.name for b in known]}.")
    data = _demo(named[0], _play(lineup, named[0], episodes))
    lineup.check_names()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def _play(lineup: Lineup, behavior: Behavior, count: int) -> list[list[RecordedRow]]:
    episodes: list[list[RecordedRow]] = []
    playing: dict[int, list[RecordedRow]] = {}
    waited = 0
    while playing or len(episodes) < count:
        if (waited := waited + 1) > PATIENCE:
            raise OptionError(
                f"No episode of {behavior.name!r} ended in {PATIENCE} steps. Give it a max_step."
            )
        chosen = lineup.choose()
        if behavior.name in lineup.message:
            decisions, endings = lineup.message[behavior.name]
            for index, agent_id in enumerate(endings.agent_id.tolist()):
                if agent_id in playing:
                    playing.pop(agent_id).append(RecordedRow(_row(behavior, endings, index), None))
                    waited = 0
            for index, agent_id in enumerate(decisions.agent_id.tolist()):
                if agent_id not in playing and len(episodes) < count:
                    episodes.append(playing.setdefault(agent_id, []))
                if agent_id in playing:
                    action = _action(*(part[index] for part in chosen[behavior.name]))
                    playing[agent_id].append(RecordedRow(_row(behavior, decisions, index), action))
        if playing or len(episodes) < count:
            lineup.step(chosen)
    return episodes


def _row(behavior: Behavior, steps: Any, index: int) -> Rows:
    one, done = slice(index, index + 1), hasattr(steps, "interrupted")
    masks = None if done else steps.action_mask
    columns = steps.agent_id, steps.group_id, steps.reward, steps.group_reward
    agent_id, group_id, reward, group_reward = (np.array(column[one]) for column in columns)
    seen = [
        s.as_package_3(values[one]) for s, values in zip(behavior.sensors, steps.obs, strict=True)
    ]
    forbidden = masks and np.hstack([mask[one] for mask in masks])
    interrupted = done and bool(steps.interrupted[index])
    return Rows(agent_id, group_id, reward, group_reward, seen, forbidden, done, interrupted)


def _action(continuous: np.ndarray, discrete: np.ndarray) -> bytes:
    return schema.AgentAction(
        continuous_actions=map(float, continuous), discrete_actions=map(int, discrete)
    ).SerializeToString()


def _demo(behavior: Behavior, episodes: list[list[RecordedRow]]) -> bytes:
    pairs, reward = [], 0.0
    for episode in episodes:
        before = _action(np.zeros(behavior.continuous), np.zeros(len(behavior.branches)))
        for row, action in episode:
            [info] = wire.agent_infos(behavior, row)
            pairs.append(wire.nested(1, info) + wire.nested(2, before))
            before, reward = action or b"", reward + row.reward.item()
    header = schema.DemonstrationMeta(
        api_version=1,
        demonstration_name="Stand-in",
        number_steps=len(pairs),
        number_episodes=len(episodes),
        mean_reward=reward / len(episodes),
    )
    first, *rest = (
        wire.varint(len(part)) + part
        for part in (header.SerializeToString(), wire.brain(behavior), *pairs)
    )
    return first.ljust(DEMO_HEADER, b"\0") + b"".join(rest)

"""Bytes that Unity's own code wrote, against what its own trainer and decoder make of them."""

import csv
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mlagents_envs.exception import UnityCommunicatorStoppedException, UnityObservationException

from tests.unity import oracle
from tests.unity.plain import plain_env
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import LocalEnvironment, record_demo, write_build

RECORDINGS = [
    "Expert3DBall",
    "test",
    "ExpertBasic",
    "ExpertGridWorld",
    "ExpertFood",
    "testdcvis",
    "testhybridvis",
]


@cache
def messages(path, limit=600):
    """Each message's (decisions, terminals) by behaviour, as mlagents-envs decodes them."""
    unity, found = LocalEnvironment(path), []
    with suppress(UnityCommunicatorStoppedException):
        while len(found) < limit:
            unity.step()
            found.append([unity.get_steps(name) for name in unity.behavior_specs])
    return found


def trainers_transitions(path):
    with path.open() as file:
        return [
            SimpleNamespace(
                behavior=row.pop("behaviour"), **{key: float(value) for key, value in row.items()}
            )
            for row in csv.DictReader(file)
        ]


@pytest.mark.parametrize(
    ("name", "warmup_steps", "areas", "shape"),
    [
        ("solo", 0, "auto", (12, 1)),
        ("solo", 0, 1, (1, 12)),
        ("teams", 0, "auto", (4, 4)),
        ("dungeon", 0, "auto", (4, 3)),
        ("dungeon", 50, "auto", (4, 3)),
        ("dungeon", 0, 1, (1, 12)),
        ("rates", 40, "auto", (2, 4)),
        ("switch", 40, "auto", (8, 2)),
        ("switch", 40, 1, (1, 16)),
    ],
)
def test_a_trace_gives_the_transitions_of_unitys_trainer(traces, name, warmup_steps, areas, shape):
    path = traces / f"{name}-1.trace"
    asking = [i for i, steps in enumerate(messages(path)) if any(d for d, _ in steps)]
    unity = LocalEnvironment(path)
    env = plain_env(unity, areas=areas, warmup_steps=warmup_steps)
    assert (*env.batch_size, env.n_agents) == shape
    if warmup_steps:
        unity.game.source.position = -1  # Rewind, so that the warm-up costs no transitions.
    data = oracle.collect(env, unity, len(asking) - 1)

    finished, unfinished = oracle.rebuild(data, env.group_map)
    # The trace may end on terminal rows, which no step reaches.
    truth = trainers_transitions(path.with_suffix(".csv"))
    last = max(d.obs[0][:, oracle.SERIAL].max(initial=0) for d, _ in messages(path)[asking[-1]])
    truth = [transition for transition in truth if transition.next_serial <= last]
    oracle.check_transitions(finished, unfinished, truth)
    oracle.check_seats(data, env.group_map)
    oracle.check_areas(data, env.group_map)
    assert len(truth) > 750
    cut_short = sum(transition.cut_short for transition in finished.values())
    if areas == "auto" and name != "rates":
        assert cut_short == 0
        assert {t.serial for t in finished.values() if t.truncated} == {
            t.serial for t in truth if t.interrupted
        }


def owed_to_the_dead(trace):
    """By agent id: how far the totals of team-mates in later messages get beyond its own."""
    totals, dead, playing, owed = {}, defaultdict(set), defaultdict(set), {}
    for ((decisions, terminals),) in trace:
        earlier = {group: set(agents) for group, agents in dead.items()}
        for steps in (terminals, decisions):
            for agent, row in steps.items():
                if steps is terminals and agent not in playing[row.group_id]:
                    continue
                totals[agent] = totals.get(agent, 0) + row.group_reward
                for mate in earlier.get(row.group_id, set()) & dead[row.group_id]:
                    owed[mate] = totals[agent] - totals[mate]
                playing[row.group_id].add(agent)
                if steps is terminals:
                    playing[row.group_id].remove(agent)
                    dead[row.group_id].add(agent)
                    if not playing[row.group_id]:
                        totals.update(dict.fromkeys(dead.pop(row.group_id), 0))
    return {agent: amount for agent, amount in owed.items() if amount}


def test_the_dead_of_the_dungeon_trace_are_brought_level_with_the_living(traces):
    path = traces / "dungeon-1.trace"
    trace, unity = messages(path), LocalEnvironment(path)
    asking = [i for i, ((decisions, _),) in enumerate(trace) if decisions]
    seats = oracle.collect(plain_env(unity), unity, len(asking) - 1)["next", "agents"]
    paid = Counter()
    amounts = seats["info", "posthumous_reward"].flatten().tolist()
    for agent, amount in zip(seats["agent_id"].flatten().tolist(), amounts, strict=True):
        paid[agent] += amount
    owed = owed_to_the_dead(trace[: asking[-1] + 1])
    # Its first row holds 0.125 from before its body's last, silent death. Plain totals would
    # take that off the 1.0 that its group then won.
    owed[39] += 0.125
    assert +paid == owed
    assert len(+paid) > 50
    assert min(amounts) == 0


def flat(steps):
    """One row's sensors, as the env's keys hold them."""
    sensors = [torch.as_tensor(values[0]) for values in steps.obs]
    entries = {}
    if vectors := [values for values in sensors if values.ndim == 1]:
        entries["observation"] = torch.cat(vectors)
    for image in (values for values in sensors if values.ndim == 3):
        entries["pixels"] = image.permute(2, 0, 1) if image.shape[2] == 3 else image
    return entries


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_arrives_unchanged(recordings, name, tmp_path, free_port):
    check_recording(recordings / f"{name}.demo", tmp_path, free_port)


@pytest.mark.parametrize("scene", ["grid", "camera"])
def test_a_recording_of_the_stand_in_arrives_unchanged(scene, tmp_path, free_port):
    """The two write their PNGs in different layouts."""
    path = tmp_path / f"{scene}.demo"
    record_demo(scene, path, "random", episodes=2)
    check_recording(path, tmp_path, free_port, image=(3, 8, 10))


def check_recording(path, tmp_path, free_port, image=(3, 84, 84)):
    try:
        rows = [message[0] for message in messages(path)]
    except UnityObservationException:
        # No release of mlagents-envs decodes both layouts of PNG. Our own link does.
        with pytest.raises(DataError, match="FastUnityEnvironment"):
            plain_env(LocalEnvironment(path))
        with plain_env(write_build(path, tmp_path), base_port=free_port) as env:
            pixels = env.rollout(5)["agents", "pixels"]
        assert pixels.shape[-3:] == image
        assert 0 <= pixels.min() < pixels.max() <= 1
        return
    while not rows[-1][0]:
        rows.pop()
    env = plain_env(LocalEnvironment(path))
    data = env.rollout(sum(len(decisions) for decisions, _ in rows) - 1, break_when_any_done=False)
    asked = [i for i, (decisions, _) in enumerate(rows) if decisions]
    for step, i in zip(data[0].unbind(0), asked, strict=False):
        now, then = step["agents"][0], step["next", "agents"][0]
        decision, outcome = rows[i][0], rows[i + 1][0] or rows[i + 1][1]
        for side, row in ((now, decision), (then, outcome)):
            assert all(torch.equal(side[key], values) for key, values in flat(row).items())
            assert side["agent_id"].int() == row.agent_id[0]
            assert side["agent_id"] >= 0
        ended = bool(rows[i + 1][1])
        assert then["reward"].item() == outcome.reward[0]
        assert then["done"] == step["next", "done"] == ended
        assert then["truncated"] == (ended and outcome.interrupted[0])
        if decision.action_mask:
            assert now["action_mask"].tolist() == (~np.hstack(decision.action_mask)[0]).tolist()

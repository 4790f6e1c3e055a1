"""Rows that Unity can send and the stand-in's scenes never do, as bytes through both decoders."""

import pytest
import torch
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto

from tests.unity.canned import BEHAVIOR, Row, ends, flags, rows, seen, start, step
from tests.unity.plain import plain_env
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, wire, write_build
from torchrl_groupstack.unity.link import schema

BRAIN = BrainParametersProto(
    brain_name=BEHAVIOR, action_spec={"num_discrete_actions": 1, "discrete_branch_sizes": [3]}
).SerializeToString()


def encode(row):
    return AgentInfoProto(
        id=row.agent,
        reward=row.reward,
        done=row.done,
        action_mask=[choice in row.forbidden for choice in range(3)],
        observations=[{"shape": [1], "float_data": {"data": [row.sees]}}],
    ).SerializeToString()


@pytest.fixture(params=["mlagents-envs", "link"])
def replay(request, tmp_path, free_port):
    """Give an env that plays these messages, whose rows go on the wire in the order given."""
    envs = []

    def make(*messages):
        turns = [wire.hello(), schema.OK, schema.OK, schema.OK]
        for index, message in enumerate(messages):
            brains = [] if index else [BRAIN]
            turns += [wire.envelope({BEHAVIOR: list(map(encode, message))}, brains), schema.OK]
        path = tmp_path / "odd.trace"
        path.write_bytes(b"".join(wire.varint(len(turn)) + turn for turn in turns))
        if request.param == "link":
            envs.append(plain_env(write_build(path, tmp_path), base_port=free_port))
        else:
            envs.append(plain_env(LocalEnvironment(path)))
        return envs[-1]

    yield make
    for env in envs:
        env.close()


def test_a_stale_mask_on_a_terminal_row_reaches_no_seat(replay):
    env = replay(
        [Row(0, sees=1, forbidden=(0,)), Row(1, sees=2, forbidden=(1,))],
        [ends(0, sees=3, forbidden=(0,)), Row(1, sees=4, forbidden=(2,)), Row(0, sees=5)],
    )
    then, now = step(env, env.reset())
    assert (flags(then), seen(then, "observation")) == ("T.:T.", [3, 4])
    for side in (then, now):
        assert seen(side, "action_mask") == [True, True, True, True, True, False]


def test_a_terminal_row_after_a_decision_is_taken_first_as_by_unitys_trainer(replay):
    env = replay(
        [Row(0, sees=1), Row(1, sees=2)],
        [Row(0, sees=3, reward=9, forbidden=(1,)), Row(1, sees=4), ends(0, sees=5, reward=1)],
        [Row(1, sees=6), Row(0, sees=7, reward=2)],
    )
    then, now = step(env, env.reset())
    assert (flags(then), seen(then, "observation"), seen(then, "reward")) == (
        "T.:T.",
        [5, 4],
        [1, 0],
    )
    assert (seen(now, "observation"), seen(now, "mask")) == ([3, 4], [True, True])
    assert seen(now, "action_mask")[:3] == [True, False, True]
    then, _ = step(env, now)
    assert (flags(then), seen(then, "observation"), seen(then, "reward")) == (
        "..:..",
        [7, 6],
        [2, 0],
    )


def test_an_agent_that_dies_after_its_decision_is_answered_and_keeps_its_seat():
    env, unity, now = start(rows(0, 1), [Row(0), Row(1), ends(0)], [Row(1)], rows(1, 2))
    _, now = step(env, now)
    now["agents", "action"] = torch.tensor([0.25, 0.5]).view(2, 1, 1)
    then = env.step(now)["next"]
    assert unity.received == {0: [0.25], 1: [0.5]}
    assert (flags(then), seen(then, "mask")) == ("..:..", [False, True])
    with pytest.raises(LayoutError, match="no free seat for agent 2"):
        step(env, then)

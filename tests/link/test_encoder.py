"""Our replies are the bytes that mlagents-envs would send."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment

from tests.link.messages import read_trace
from torchrl_groupstack.unity.link import encoder


def stock_reply(actions, side_channel):
    env = SimpleNamespace(
        _env_state={name: (action.continuous, None) for name, action in actions.items()},
        _side_channel_manager=SimpleNamespace(generate_side_channel_messages=lambda: side_channel),
        _wrap_unity_input=UnityEnvironment._wrap_unity_input,
    )
    unity_input = UnityEnvironment._generate_step_input(env, actions)
    return UnityMessageProto(header={"status": 200}, unity_input=unity_input)


@st.composite
def action_tuples(draw):
    agents, widths = draw(st.integers(0, 5)), st.sampled_from([0, 1, 3, 40])
    choices = draw(st.sampled_from([(0, 127), (0, 128), (-1, 3), (-(2**31), 2**31 - 1)]))
    floats = st.floats(width=32, allow_nan=False)
    continuous = draw(arrays(np.float32, (agents, draw(widths)), elements=floats))
    discrete = draw(arrays(np.int32, (agents, draw(widths)), elements=st.integers(*choices)))
    order = draw(st.sampled_from("CF"))
    return ActionTuple(np.array(continuous, order=order), np.array(discrete, order=order))


@given(st.dictionaries(st.text(max_size=4), action_tuples(), max_size=3), st.binary(max_size=200))
def test_generated_actions(actions, side_channel):
    ours = encoder.reply(encoder.step_input(actions, bytearray(side_channel)))
    theirs = stock_reply(actions, side_channel)
    assert UnityMessageProto.FromString(ours) == theirs
    if len(actions) < 2 and "" not in actions:  # Protobuf writes a map in no fixed order.
        assert ours == theirs.SerializeToString()


@pytest.mark.parametrize("choice", [-1, 0, 127, 128, 255, 256, 16_384])
def test_choices_at_the_edges_of_a_varints_bytes(choice):
    actions = {"A": ActionTuple(discrete=np.array([[1, 2], [choice, 3]]))}
    ours = encoder.reply(encoder.step_input(actions, b""))
    assert ours == stock_reply(actions, b"").SerializeToString()


@pytest.mark.parametrize("name", ["solo", "teams", "dungeon", "rates", "switch"])
def test_the_replies_that_unity_accepted(traces, name):
    replies = [reply for _, reply in read_trace(traces / f"{name}-1.trace") if reply]
    steps = [each for each in map(UnityMessageProto.FromString, replies) if is_step(each)]
    assert len(steps) > 290
    for message in steps:
        recorded = message.unity_input.rl_input
        actions = {
            behavior: ActionTuple(
                np.array([each.continuous_actions for each in rows.value]),
                np.array([each.discrete_actions for each in rows.value]),
            )
            for behavior, rows in recorded.agent_actions.items()
        }
        ours = encoder.reply(encoder.step_input(actions, recorded.side_channel))
        assert UnityMessageProto.FromString(ours) == message


def is_step(message):
    return message.header.status == 200 and message.unity_input.rl_input.command == 0

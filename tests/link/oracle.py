"""What mlagents-envs itself makes of a message, and how to compare ours with it."""

import mlagents_envs
import numpy as np
from mlagents_envs.base_env import DecisionSteps, TerminalSteps
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.rpc_utils import behavior_spec_from_proto, steps_from_proto

from torchrl_groupstack.unity.link.decoder import Decoder, open_envelope
from torchrl_groupstack.unity.mlagents import their_spec

# Each release of mlagents-envs decodes PNGs in one layout only.
STOCK_IS_CHANNELS_FIRST = not mlagents_envs.__version__.startswith("0.")
MOST_VALUES = 1 << 28


def decode(data, decoder=None):
    return (decoder or Decoder(MOST_VALUES)).decode(open_envelope(data))


class Stock:
    """Reads one player's messages with protobuf and mlagents-envs' own functions.

    If the PNGs are in the layout that the installed release cannot read, their shapes are turned
    to the other before it sees them, and its arrays are turned back.
    """

    def __init__(self, channels_first=STOCK_IS_CHANNELS_FIRST):
        self.specs = {}
        self.turn = None
        if channels_first != STOCK_IS_CHANNELS_FIRST:
            self.turn = (1, 2, 0) if channels_first else (2, 0, 1)

    def decode(self, data):
        output = UnityMessageProto.FromString(data).unity_output
        infos = output.rl_output.agentInfos
        for parameters in output.rl_initialization_output.brain_parameters:
            if rows := infos[parameters.brain_name].value:
                self.specs[parameters.brain_name] = behavior_spec_from_proto(parameters, rows[0])
        steps = {name: self._steps(infos[name].value, spec) for name, spec in self.specs.items()}
        return steps, output.rl_output.side_channel

    def _steps(self, rows, spec):
        if not rows:
            return DecisionSteps.empty(spec), TerminalSteps.empty(spec)
        sensors = list(spec.observation_specs)
        turned = [i for i, each in enumerate(rows[0].observations) if each.compression_type]
        turned = turned if self.turn else []
        for index in turned:
            shape = tuple(sensors[index].shape[axis] for axis in self.turn)
            sensors[index] = sensors[index]._replace(shape=shape)
            for row in rows:
                row.observations[index].shape[:] = shape
        both = steps_from_proto(rows, spec._replace(observation_specs=sensors))
        for steps in both:
            for index in turned:
                steps.obs[index] = steps.obs[index].transpose(0, *np.argsort(self.turn) + 1)
        return both


class Both:
    """Gives each message to our decoder and to `Stock`, and insists on the same answer."""

    def __init__(self, most_values=MOST_VALUES, **layout):
        self.ours, self.stock = Decoder(most_values), Stock(**layout)
        self.specs = {}

    def check(self, data):
        output = decode(data, self.ours)
        self.specs.update(output.new_specs)
        steps, side_channel = self.stock.decode(data)
        assert {name: their_spec(it) for name, it in self.specs.items()} == self.stock.specs
        assert output.side_channel == side_channel
        assert_same_steps(output.steps, steps)
        return output


def assert_same_steps(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        for left, right in zip(ours[name], theirs[name], strict=True):
            assert type(left).__name__ == type(right).__name__
            assert_same(left.group_id, np.array(right.group_id, np.int32))
            own = "action_mask" if hasattr(left, "action_mask") else "interrupted"
            for field in ("obs", "reward", "agent_id", "group_reward", own):
                assert_same(getattr(left, field), getattr(right, field))


def assert_same(ours, theirs):
    """Exactly equal, and as free to be written to. (Pure-Python protobuf turns -0.0 into 0.0.)"""
    if theirs is None:
        assert ours is None
    elif isinstance(theirs, list):
        for left, right in zip(ours, theirs, strict=True):
            assert_same(left, right)
    else:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.array_equal(ours, theirs), (ours, theirs)
        assert ours.flags.writeable

"""Samplers, engine settings and statistics."""

import uuid

import numpy as np
import pytest
from mlagents_envs.side_channel import OutgoingMessage
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager
from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod, StatsSideChannel

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.unity import statistics
from torchrl_groupstack.unity.parameters import check_parameters
from torchrl_groupstack.unity.players.channels import Channels
from torchrl_groupstack.unity.players.player import Player


def sampler(kind, **arguments):
    return {"sampler_type": kind, "sampler_parameters": arguments}


def channels(*given, **parameters):
    return Channels(given, engine={}, parameters=parameters)


@pytest.mark.parametrize(
    ("value", "method", "arguments"),
    [
        (np.float32(2), "set_float_parameter", [2]),
        (sampler("constant", value=3), "set_float_parameter", [3]),
        (sampler("uniform", max_value=4, seed=7), "set_uniform_sampler_parameters", [0, 4, 9]),
        (sampler("gaussian", st_dev=3, seed=0), "set_gaussian_sampler_parameters", [1, 3, 2]),
        (
            sampler("multirangeuniform", intervals=[[1, 2], (5, 9)], seed=1),
            "set_multirangeuniform_sampler_parameters",
            [[(1, 2), (5, 9)], 3],
        ),
    ],
)
def test_a_parameter_is_sent_as_mlagents_envs_would_with_the_workers_seed(value, method, arguments):
    ours, theirs = EnvironmentParametersChannel(), EnvironmentParametersChannel()
    channels(ours, mass=value).configure(seed=0, offset=2)
    getattr(theirs, method)("mass", *arguments)
    assert ours.message_queue == theirs.message_queue


def test_samplers_with_no_seed_follow_the_players_and_never_share_one():
    def seeds(seed, offset):
        channel, uniform = EnvironmentParametersChannel(), {"sampler_type": "uniform"}
        each = channels(channel, a=uniform, b=sampler("uniform", seed=-1))
        each.configure(seed, offset)
        each.set_parameters({"a": uniform})
        return [bytes(message[9:13]) for message in channel.message_queue]

    assert seeds(0, 0) == seeds(0, 0)
    assert len({*seeds(0, 0), *seeds(1, 0), *seeds(0, 1)}) == 9


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (1e39, "finite number"),
        ([0, 1], "a sampler or a finite number"),
        ({"min_value": 1}, "has a 'sampler_type'"),
        ({"sampler_type": "uniform", "min_value": 1}, "and nothing else"),
        (sampler("normal"), "one of .*gaussian"),
        (sampler("gaussian", std=1), r"takes \['mean', 'st_dev', 'seed'\]"),
        (sampler("gaussian", st_dev=-1), "negative"),
        (sampler("gaussian", mean="1"), "must be finite numbers"),
        (sampler("uniform", min_value=2), "above its max_value"),
        (sampler("uniform", seed=0.5), "whole number"),
        *((sampler("multirangeuniform", intervals=it), "pairs") for it in ([], [1, 2], [[2, 1]])),
    ],
)
def test_bad_parameters(value, words):
    with pytest.raises(OptionError, match=f"parameter 'mass'.*{words}"):
        check_parameters({"fine": 1, "mass": value})


def test_the_trainers_settings_are_for_launched_players_and_give_way():
    def told(source, **options):
        channels = Player(source, **options).channels
        channels.configure(0, 0)
        return channels.drain()

    stock = EngineConfigurationChannel()
    stock.set_configuration_parameters(84, 84, 5, 1.5, -1, 60)
    assert (
        told("game", time_scale=1.5) == SideChannelManager([stock]).generate_side_channel_messages()
    )
    assert told(None) == told("game", side_channels=[EngineConfigurationChannel()]) == b""


def test_a_time_scale_under_one_is_sent_and_explained(caplog):
    Channels((), engine={"time_scale": 0.5}, parameters={})
    assert "takes time_scale=0.5 for 1" in caplog.text


def test_what_comes_in_is_read_or_reported(caplog):
    stats, unknown = StatsSideChannel(), RawBytesChannel(uuid.UUID(int=7))
    for value in (2, 5):
        message = OutgoingMessage()
        message.write_string("Goals")
        message.write_float32(value)
        message.write_int32(StatsAggregationMethod.SUM.value)
        stats.queue_message_to_send(message)
        unknown.send_raw_data(b"hi")
    data = bytes(SideChannelManager([stats, unknown]).generate_side_channel_messages())
    for given in ([], [unknown]):
        ours = channels(*given)
        ours.deliver(data)
        assert {name: each.value for name, each in ours.pop_statistics().items()} == {"Goals": 7}
    assert caplog.text.count(str(unknown.channel_id)) == 1
    assert unknown.get_and_clear_received_messages() == [b"hi", b"hi"]
    with pytest.raises(DataError, match="cut short"):
        channels().deliver(data[:-1])


def recorded(*values):
    channel = StatsSideChannel()
    for method in StatsAggregationMethod:
        channel.stats[method.name] = [(value, method) for value in values]
    return channels(channel).pop_statistics()


def test_statistics_of_two_players():
    merged = statistics.merge_statistics([recorded(1, 6, 2), recorded(7)])
    assert {name: (each.kind, each.value, list(each.values)) for name, each in merged.items()} == {
        "AVERAGE": ("mean", 4, []),
        "MOST_RECENT": ("latest", 4.5, [2, 7]),
        "SUM": ("sum", 16, []),
        "HISTOGRAM": ("histogram", 4, [1, 6, 2, 7]),
    }
    whole = statistics.summarize(merged, histograms=True)
    assert (whole["HISTOGRAM"].tolist(), whole["SUM"]) == ([1, 6, 2, 7], 16)


def test_a_histogram_that_nobody_reads_is_bounded_and_says_so(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_VALUES", 4)
    long = recorded(*range(7))
    assert statistics.summarize(long, histograms=False)["HISTOGRAM"] == 3
    with pytest.warns(UserWarning, match="last 3 of the 7 values of 'HISTOGRAM'"):
        assert statistics.summarize(long, histograms=True)["HISTOGRAM"].tolist() == [4, 5, 6]

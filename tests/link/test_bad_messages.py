"""A message that is wrong gets an error that says what is wrong, and with whom."""

import math

import pytest

from tests.link.messages import EMPTY, NAME, around, brain, field, first, later, row, vector
from tests.link.oracle import MOST_VALUES, decode
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.link.decoder import Decoder

GOOD = row(1, vector([1, 2], name="Eyes"))


@pytest.fixture
def decoder():
    decoder = Decoder(MOST_VALUES)
    decode(first([GOOD], branches=(2, 3)), decoder)
    return decoder


@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", ["reward", "group_reward", "vector", "image"])
def test_nan_names_the_agent(place, value, done):
    def agent(agent_id, **bad):
        sensors = vector([0, bad.pop("vector", 0)]), vector([[[bad.pop("image", 0)]]], name="Eye")
        return row(agent_id, *sensors, done=done, **bad)

    source = {"vector": "sensor 0", "image": r"sensor 1 \('Eye'\)"}
    source = source.get(place, "its " + place.replace("_", " "))
    with pytest.raises(DataError, match=rf"Agent -5 of behaviour 'Probe\?team=0' .* in {source}"):
        decode(first([agent(3), agent(-5, **{place: value}), agent(8)]))


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (row(9), "0 sensors, but the behaviour has 1"),
        (row(9, vector([1, 2]), vector([3])), "2 sensors"),
        (row(9, vector([1, 2, 3])), r"shape is \(3,\), but the behaviour's is \(2,\)"),
        (row(9, vector([[1, 2]])), r"shape is \(1, 2\)"),
        (row(9, vector([1], shape=[2])), r"1 floats came for the shape \(2,\)"),
        (row(9, vector([1, 2, 3], shape=[2])), "3 floats came"),
        (row(9, {"shape": [2], "compression_type": 1, "compressed_data": b"x" * 8}), "0 floats"),
        (row(9, vector([1, 2]), action_mask=[1, 0]), "mask has 2 entries for 5 choices"),
    ],
)
def test_a_row_that_disagrees_with_its_spec(decoder, bad, problem):
    with pytest.raises(DataError, match=rf"agent 9 of behaviour 'Probe\?team=0': .*{problem}"):
        decode(later([GOOD, bad, GOOD]), decoder)


def test_two_wrong_sizes_do_not_cancel(decoder):
    with pytest.raises(DataError, match="agent 2"):
        decode(later([row(2, vector([1], shape=[2])), row(3, vector([1] * 3, shape=[2]))]), decoder)


def test_every_truncation(decoder):
    data = later([GOOD, row(-2, vector([3, 4]), reward=1, action_mask=[1, 0, 0, 0, 1])])
    for size in set(range(1, len(data))) - {len(EMPTY)}:
        with pytest.raises(DataError, match="truncated or corrupt"):
            decode(data[:size], decoder)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\x00\x00", "the number 0"),
        (b"\xff\xff\xff\xff\x7f\x00", "has the number"),
        (b"\x0f", "wire type 7"),
        (b"\x0c", "wire type 4"),
        (b"\x0b", "no end"),
        (b"\x0b" * 100_000, "no end"),
        (b"\x08" + b"\xff" * 11, "too long"),
        (b"\x12\xff\xff\xff\xff\xff\xff\xff\xff\x7f", "lacks its last"),
        (field(2, field(1, field(2, field(1, b"\xff")))), "not UTF-8"),
        (field(2, field(2, b"\x2a\x05")), "specs cannot be read"),
        (field(2, field(2, bytes(2 << 20))), "specs take"),
        (around(field(1, b"\x3d\0\0")), "behaviour 'Probe.*lacks its last 2 bytes"),
        (around(field(1, field(13, field(5, bytes(1 << 18))))), "description takes"),
        (around(field(1, field(13, field(8, b"\xff")))), "a sensor cannot be read"),
        (around(field(1, field(13, field(4, field(1, b"12345"))))), "5 bytes long"),
        (around(field(1, field(13, field(1, bytes(100_000))))), "more than 8 numbers"),
        (around(field(1, field(13, b"") * 100_000)), "more than 1024 sensors"),
        (around(field(1, b""), "Stranger"), "'Stranger', whose spec never came"),
        (b"".join(around(b"", str(name)) for name in range(5000)), "more than 4096 behaviours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_bytes(decoder, data, problem):
    with pytest.raises(DataError, match=problem):
        decode(data, decoder)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (first([row(1, vector([1], shape=[-1, -1]))]), "negative size"),
        (first([GOOD], continuous=-1), "negative size"),
        (first([GOOD], branches=(3, -3)), "negative size"),
        (first([GOOD], continuous=2**31 - 1), "max_message_bytes"),
        (first([GOOD], branches=(2**31 - 1,)), "max_message_bytes"),
        (first([row(1, {"shape": [2**31 - 1] * 3 + [0]})]), "max_message_bytes"),
        (first([row(1, vector([1], observation_type=9))]), "specs cannot be read"),
        (
            later([GOOD], brains=[{"brain_name": NAME, "vector_action_space_type_deprecated": 1}]),
            "specs cannot be read",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_specs(data, problem):
    with pytest.raises(DataError, match=problem):
        decode(data)


def test_a_flood_of_empty_rows_is_cut_off():
    decoder = Decoder(100_000)
    decode(later([row(1)], brains=[brain()]), decoder)
    with pytest.raises(DataError, match="more than 100,000 values"):
        decode(around(b"\x0a\x00" * 10_000_000), decoder)

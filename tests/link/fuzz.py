"""Fuzz the link's parsers with atheris.

    pip install atheris
    python -m tests.link.fuzz FOLDER -max_total_time=300 -timeout=10 -rss_limit_mb=1024

FOLDER keeps the corpus. Turn any input that fails into a test in test_fuzz.py.
"""

import struct
import sys
import zlib
from copy import copy
from functools import cache
from pathlib import Path
from random import Random

from tests.link import messages as m

MOST_VALUES = 50_000


def openings():
    """First messages, with specs. An input's first byte chooses the one before it, or HTTP2."""
    pixels = [[[10 * y + x, 7, 200] for x in range(3)] for y in range(2)]
    ray = m.vector([1, 2, 3], name="Ray", dimension_properties=[1])
    vectors = [
        m.row(1, ray, m.vector([[4], [5]]), reward=1, action_mask=[0, 1, 0, 0, 1], group_id=2),
        m.row(-1, ray, m.vector([[6], [7]]), done=True, max_step_reached=True, group_reward=3),
    ]
    mapped = m.camera((2, 2, 3), m.png(pixels) * 2, [0, 0, 0, 1, -1, -1])
    return [
        m.proto(vectors, [m.brain(branches=(2, 3))], b"side"),
        m.proto([m.row(3, mapped, m.vector([]))], [m.brain()]),
        m.proto([m.row(4, m.camera((2, 3, 3), m.png(pixels)))], [m.brain()]),
    ]


OPENINGS = [message.SerializeToString() for message in openings()]

HTTP2 = 255


def seeds():
    yield bytes([HTTP2]) + m.Client().call(b"four")
    for index, message in enumerate(openings()):
        for with_specs in (True, False):
            if not with_specs:
                message.unity_output.ClearField("rl_initialization_output")
            yield bytes([index]) + message.SerializeToString()
            yield from (bytes([index]) + m.scramble(message, Random(seed)) for seed in range(3))


def mend_checksums(data):
    """Give PNG chunks their right CRC, or the fuzzer would never get past one."""
    data, start = bytearray(data), 0
    while (start := data.find(b"\x89PNG", start) + 1) > 0:
        at = start + 7
        while (end := at + 8 + int.from_bytes(data[at : at + 4], "big")) + 4 <= len(data):
            data[end : end + 4] = struct.pack(">I", zlib.crc32(data[at + 4 : end]))
            at = end + 4
    return bytes(data)


def mutate_inside(data, rng, mutate):
    """Change one nested field and correct the lengths around it, which a blind change breaks."""
    from torchrl_groupstack.errors import DataError
    from torchrl_groupstack.unity.link.wire import SIZED, fields

    try:
        parts = [(tag, bytes(payload)) for tag, payload in fields(memoryview(data))]
    except DataError:
        parts = []
    if not parts or rng.random() < 0.05:
        return mutate(data)
    index = rng.choices(range(len(parts)), [len(payload) + 4 for _, payload in parts])[0]
    tag, payload = parts[index]
    if rng.random() < 0.1:
        parts[index : index + 1] = [parts[index]] * rng.choice((0, 2))
    else:
        inner = mutate_inside(payload, rng, mutate) if tag & 7 == SIZED else mutate(payload)
        parts[index] = tag, inner if tag & 7 == SIZED else (inner + payload)[: len(payload)]
    return b"".join(
        m.field(tag >> 3, payload) if tag & 7 == SIZED else m.number(tag) + payload
        for tag, payload in parts
    )


def check(data):
    """An input may only raise DataError, and the template must not change the answer.

    Where protobuf and mlagents-envs read it too, they must agree. Gives whether we read it.
    """
    from tests.link.oracle import assert_same_steps

    if data[:1] == bytes([HTTP2]):
        return _call(data[1:])
    decoder, stock = _opened(sum(data[:1]) % len(OPENINGS))
    message = mend_checksums(data[1:])
    ours, general = _read(decoder, message, True), _read(decoder, message, False)
    assert (ours is None) == (general is None)
    if ours is None:
        return False
    assert_same_steps(ours.steps, general.steps)
    stock = copy(stock)
    stock.specs = dict(stock.specs)
    try:
        steps, side_channel = stock.decode(message)
    except Exception:
        return True
    assert ours.side_channel == side_channel
    assert_same_steps(ours.steps, steps)
    return True


def _call(data):
    from torchrl_groupstack.errors import GroupStackError
    from torchrl_groupstack.unity.link.calls import Calls

    calls, message = Calls(64), None
    try:
        for start in range(0, len(data), 50):
            if (message := calls.feed(data[start : start + 50])) is not None:
                assert len(message) <= 64
                calls.reply(bytes(70_000))
    except (GroupStackError, ConnectionError):
        return False
    return message is not None


@cache
def _opened(index):
    from tests.link.oracle import Both

    both = Both(MOST_VALUES, channels_first=index != 2)
    both.check(OPENINGS[index])
    return both.ours, both.stock


def _read(decoder, message, with_template):
    from tests.link.oracle import decode
    from torchrl_groupstack.errors import DataError
    from torchrl_groupstack.unity.link.template import Template

    decoder, records = copy(decoder), Template.records
    decoder._behaviors = dict(decoder._behaviors)
    Template.records = records if with_template else lambda *_: None
    try:
        return decode(message, decoder)
    except DataError:
        return None
    finally:
        Template.records = records


def main():
    import atheris

    # The link is imported this late so that atheris can instrument it.
    with atheris.instrument_imports(include=["torchrl_groupstack"]):
        import torchrl_groupstack.unity.link.connection  # noqa: F401
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)

    def mutator(data, most, seed):
        if data[:1] == bytes([HTTP2]):
            return data[:1] + atheris.Mutate(data[1:], most - 1)
        inner = mutate_inside(data[1:], Random(seed), lambda x: atheris.Mutate(x, len(x) + 8))
        return (data[:1] + inner)[:most]

    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/"], check, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

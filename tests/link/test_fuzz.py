"""The fuzzer's check, without atheris: on its seeds, and on seeded changes to them."""

from random import Random

import numpy as np

from tests.link.fuzz import HTTP2, check, mutate_inside, seeds
from tests.link.messages import NAME, around, field, first
from tests.link.oracle import decode


def test_every_seed_is_read():
    assert all(map(check, seeds()))


def test_a_reward_of_minus_zero():
    """Found by atheris. We keep the sign, as C++ protobuf does; pure-Python protobuf drops it."""
    body = b"\x3d\0\0\0\x80"
    assert np.signbit(decode(first([]) + around(field(1, body))).steps[NAME][0].reward).all()


def test_changed_seeds():
    rng = Random(0)

    def change(data):
        at = rng.randrange(len(data) + 1)
        return data[:at] + rng.randbytes(rng.randint(0, 1)) + data[at + rng.randint(0, 1) :]

    outcomes = [
        check(
            seed[:1]
            + (change(seed[1:]) if seed[0] == HTTP2 else mutate_inside(seed[1:], rng, change))
        )
        for seed in seeds()
        for _ in range(60)
    ]
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9

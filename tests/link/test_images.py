"""PNGs in both layouts, and PNGs that lie."""

import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.link.messages import NAME, camera, first, png, raw_png, row, vector
from tests.link.oracle import Both, decode
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.link.decoder import Decoder

PIXELS = np.arange(4 * 5 * 3).reshape(4, 5, 3)
RGB = png(PIXELS)
BLACK = zlib.compress(bytes(4 * (1 + 5 * 3)))


def image(*sensor, **fields):
    return decode(first([row(7, camera(*sensor, **fields))])).steps[NAME][0].obs[0][0]


@st.composite
def cameras(draw):
    """Give a sensor's layout, and a function that takes one picture with it."""
    height, width, count = (draw(st.integers(1, most)) for most in (5, 5, 3))
    mapping = draw(st.lists(st.integers(-1, 4), min_size=3 * count, max_size=3 * count))
    ranks = {channel: rank for rank, channel in enumerate(sorted({*mapping} - {-1}))}
    mapping = [ranks.get(channel, -1) for channel in mapping] * bool(ranks) * draw(st.booleans())
    channels = len(ranks) if mapping else 3 * count - draw(st.integers(0, 2))
    channels_first = draw(st.booleans())
    shape = (channels, height, width) if channels_first else (height, width, channels)
    properties = (1, 2, 2) if channels_first else (2, 2, 1)
    properties *= len({*shape}) == 1 or draw(st.booleans())

    def shoot(rng):
        data = b"".join(png(rng.integers(0, 256, (height, width, 3))) for _ in range(count))
        return camera(shape, data, mapping, dimension_properties=properties)

    return channels_first, shoot


@given(cameras(), st.lists(st.booleans(), min_size=1, max_size=3))
def test_generated_cameras(sensor, endings):
    channels_first, shoot = sensor
    rng = np.random.default_rng(0)
    rows = [row(i, vector([i]), shoot(rng), done=done) for i, done in enumerate(endings)]
    Both(channels_first=channels_first).check(first(rows))


def test_both_layouts_by_hand():
    np.testing.assert_allclose(image((4, 5, 3), RGB) * 255, PIXELS, atol=1e-4)
    np.testing.assert_allclose(image((3, 4, 5), RGB) * 255, PIXELS.transpose(2, 0, 1), atol=1e-4)


def test_a_mapping_by_hand():
    planes = image((2, 4, 5), RGB + png(PIXELS + 100), [1, -1, 1, -1, 0, -1]) * 255
    np.testing.assert_allclose(planes, [PIXELS[..., 1] + 100, PIXELS[..., 0] + 1], atol=1e-4)


@pytest.mark.parametrize("properties", [(1, 2, 2), (2, 2, 1), ()])
def test_a_cube_follows_its_dimension_properties(properties):
    cube = PIXELS[:3, :3]
    expected = cube if properties == (2, 2, 1) else cube.transpose(2, 0, 1)
    decoded = image((3, 3, 3), png(cube), dimension_properties=properties)
    np.testing.assert_allclose(decoded * 255, expected, atol=1e-4)


def test_grey_and_transparent_pngs():
    grey, rgba = PIXELS[..., 0], np.arange(80).reshape(4, 5, 4)
    np.testing.assert_allclose(image((1, 4, 5), png(grey))[0] * 255, grey, atol=1e-4)
    np.testing.assert_allclose(image((4, 5, 3), png(rgba)) * 255, rgba[..., :3], atol=1e-4)


def test_agents_of_one_behaviour_may_differ_in_compression():
    rows = [row(1, vector(PIXELS / 255)), row(2, camera((4, 5, 3), RGB))]
    np.testing.assert_allclose(*decode(first(rows)).steps[NAME][0].obs[0], atol=1e-6)


@pytest.mark.parametrize(
    ("data", "mapping", "problem"),
    [
        (b"", (), "holds no PNG"),
        (b"GIF89a" + bytes(40), (), "not a PNG"),
        (RGB + b"x", (), "not a PNG"),
        (RGB[:-1], (), "cut short"),
        (RGB[:50] + bytes([RGB[50] ^ 1]) + RGB[51:], (), "checksum"),
        (RGB[:8] + RGB[33:], (), "no header"),
        (png(PIXELS[:3]), (), r"3 high and 5 wide, but the shape is \(3, 4, 5\)"),
        (RGB + png(PIXELS[:3]), (0, 1, 2) * 2, "3 high"),
        (RGB * 2, (), "more PNGs"),
        (png(PIXELS[..., 0]), (), "1 channels of the 3"),
        (RGB, (0, 1), "mapping"),
        (RGB * 2, range(6), "mapping"),
        (RGB, (-1, -1, -1), "mapping"),
        (RGB, (0, 1, 1), "mapping"),
        (RGB, (0, 1, 3), "mapping"),
        (RGB, (0, 1, 2, -1), "mapping"),
        (raw_png(4, 5, b"not zlib"), (), "pixels are corrupt"),
        (raw_png(4, 5, b""), (), "pixels are corrupt"),
        (raw_png(4, 5, zlib.compress(bytes(16 * 3))), (), "pixels are corrupt"),
        (raw_png(4, 5, zlib.compress(bytes(16 * 4 - 1))), (), "pixels are corrupt"),
        (raw_png(4, 5, zlib.compress(b"\x09" * 64)), (), "pixels are corrupt"),
        (raw_png(4, 5, BLACK, depth=16), (), "not 8-bit"),
        (raw_png(4, 5, BLACK, colour=3), (), "not 8-bit"),
        (raw_png(4, 5, BLACK, interlace=1), (), "interlaced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_pngs(data, mapping, problem):
    with pytest.raises(DataError, match=f"agent 7 of behaviour 'Probe.*sensor 0.*{problem}"):
        image((3, 4, 5), data, mapping)


@pytest.fixture(scope="module")
def bomb():
    return zlib.compress(bytes(64 << 20), 1)


@pytest.fixture
def small_heap():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize("side", [4000, 2**31 - 1])
def test_a_png_larger_than_its_shape_is_not_inflated(bomb, small_heap, side):
    with pytest.raises(DataError, match=f"{side} high and {side} wide"):
        image((3, 4, 5), raw_png(side, side, bomb))


def test_pixels_beyond_the_header_are_not_inflated(bomb, small_heap):
    with pytest.raises(DataError, match="pixels are corrupt"):
        image((3, 4, 5), raw_png(4, 5, bomb))


def test_a_bomb_in_a_text_chunk_is_not_inflated(bomb, small_heap):
    assert not image((3, 4, 5), raw_png(4, 5, BLACK, b"zTXtk\0\0" + bomb)).any()


def test_a_shape_that_admits_a_bomb_is_refused(bomb, small_heap):
    with pytest.raises(DataError, match="max_message_bytes"):
        image((3, 20_000, 20_000), raw_png(20_000, 20_000, bomb))


def test_many_small_pngs_share_one_allowance():
    sensor = camera((3, 64, 64), png(np.zeros((64, 64, 3))))
    assert len(decode(first([row(1, sensor)] * 8), Decoder(100_000)).steps[NAME][0]) == 8
    with pytest.raises(DataError, match="more than 100,000 values"):
        decode(first([row(1, sensor)] * 9), Decoder(100_000))


@pytest.mark.parametrize("shape", [(1, 64, 64), (64, 64, 1), (2, 4096, 2), (1, 4096, 1)])
def test_channels_that_a_mapping_drops_count_too(shape):
    channels, size = (shape[0], shape[1:]) if shape == (1, 64, 64) else (shape[2], shape[:2])
    mapping = [*range(channels)] + [-1] * (300 - channels)
    sensor = camera(shape, png(np.zeros((*size, 3))) * 100, mapping)
    with pytest.raises(DataError, match="more than 100,000 values"):
        decode(first([row(1, sensor)]), Decoder(100_000))

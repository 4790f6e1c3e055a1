"""Whatever the package and whoever decodes, an image reaches the env as the game drew it."""

import warnings

import numpy as np
import pytest
from mlagents_envs.base_env import BaseEnv
from mlagents_envs.environment import UnityEnvironment

from tests.link.messages import EMPTY, NAME, camera, first, hello, later, png, row, vector
from tests.link.oracle import STOCK_IS_CHANNELS_FIRST, decode
from tests.link.puppet import Puppet
from torchrl_groupstack import UnityGroupEnv
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team
from torchrl_groupstack.unity.players.player import Player

CHW = (1, 2, 2)
DRAWN = np.arange(3 * 4 * 5, dtype=np.float32).reshape(3, 4, 5) / 255
SCRAMBLED = DRAWN.transpose(1, 2, 0).reshape(DRAWN.shape)
RAW = vector(SCRAMBLED, dimension_properties=CHW, name="Eye")
PNG = camera(DRAWN.shape, png((DRAWN * 255).round().transpose(1, 2, 0)), dimension_properties=CHW)
SCRIPT = [first([row(1, RAW)]), later([row(1, RAW, done=True), row(1, RAW)])]


class Hiding(BaseEnv):
    """A wrapper that passes on nothing beyond `BaseEnv`."""

    def __init__(self, unity):
        self._unity = unity

    behavior_specs = property(lambda self: self._unity.behavior_specs)
    reset = property(lambda self: self._unity.reset)
    step = property(lambda self: self._unity.step)
    close = property(lambda self: self._unity.close)
    get_steps = property(lambda self: self._unity.get_steps)
    set_actions = property(lambda self: self._unity.set_actions)
    set_action_for_agent = property(lambda self: self._unity.set_action_for_agent)


def images(source, **options):
    """Give each sensor's images in the decision and terminal rows, and the warnings."""
    player = Player(source, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        player.begin_start()
        player.finish_start()
        player.send_reset()
        player.receive()
        player.send({})
        both = player.receive()[NAME]
    player.close()
    found = [np.concatenate(each) for each in zip(*(steps.obs for steps in both), strict=True)]
    return found, [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(
    ("said", "given", "expected", "doubt"),
    [
        ("3.0.0", None, DRAWN, None),
        ("3.0.0-exp.1", None, DRAWN, None),
        ("2.3.0-exp.3", None, SCRAMBLED, None),
        ("4.0.0", None, DRAWN, None),
        ("4.0.1", None, SCRAMBLED, None),
        ("4.1.0", None, SCRAMBLED, None),
        ("", None, SCRAMBLED, "does not say which package"),
        ("4.0.1", "3.0.0", DRAWN, None),
        ("4.0.0", "4.0.1", SCRAMBLED, None),
    ],
)
@pytest.mark.parametrize("way", ["launched", "ready", "wrapped"])
def test_the_version_decides_and_nothing_is_reordered_twice(
    connect, free_port, way, said, given, expected, doubt
):
    handshake = hello(package=said), EMPTY
    if way == "launched":
        puppet = Puppet(free_port, *SCRIPT, handshake=handshake)
        (found,), doubts = images(None, base_port=free_port, package_version=given)
        puppet.close()
    else:
        own = given if way == "wrapped" else None
        unity, _ = connect(*SCRIPT, handshake=handshake, package_version=own)
        source = Hiding(unity) if way == "wrapped" else unity
        (found,), doubts = images(source, package_version=given)
    np.testing.assert_array_equal(found, [expected] * 2)
    assert [doubt in each and "'Eye'" in each for each in doubts] == [True] * bool(doubt)


def test_only_uncompressed_images_declared_channels_first_are_reordered(connect):
    others = [vector(DRAWN, dimension_properties=order) for order in ((2, 2, 1), ())]
    rows = [row(1, RAW, PNG, *others), row(2, PNG, RAW, *others)]
    unity, _ = connect(first(rows), handshake=(hello(package="3.0.0"), EMPTY))
    unity.reset()
    np.testing.assert_allclose(unity.get_steps(NAME)[0].obs, [[DRAWN] * 2] * 4, atol=1e-7)


@pytest.mark.parametrize(("given", "expected"), [(None, SCRAMBLED), ("3.0.0", DRAWN)])
def test_a_stock_environment_needs_the_argument_and_says_so(free_port, given, expected):
    sensors = [RAW, PNG] if STOCK_IS_CHANNELS_FIRST else [RAW]
    script = first([row(1, *sensors)]), later([row(1, *sensors)])
    puppet = Puppet(free_port, *script, handshake=(hello(package="3.0.0"), EMPTY))
    found, doubts = images(UnityEnvironment(base_port=free_port), package_version=given)
    puppet.close()
    np.testing.assert_allclose(found, [[expected], [DRAWN]][: len(sensors)], atol=1e-7)
    assert ["package_version='3.0.0'" in each for each in doubts] == [True] * (given is None)


@pytest.mark.parametrize("version", ["3.0.0", "4.0.0", "4.0.1"])
@pytest.mark.parametrize("hidden", [False, True])
def test_an_env_gives_the_stand_ins_true_pixels(hidden, version):
    eyes = [Sensor((3, 4, 5), "Raw"), *[Sensor((3, 4, 5), "Png", png=True)] * (not hidden)]
    scene = Probe(teams=[Team(sensors=[Sensor((6,)), *eyes])], areas=2, max_step=10)
    unity = LocalEnvironment(scene, package_version=version)
    source, options = (Hiding(unity), {"package_version": version}) if hidden else (unity, {})
    with UnityGroupEnv(source, **options) as env:
        after = env.rollout(5, break_when_any_done=False)["next", "agents"]
    serials = after["observation"][..., 2].flatten().long().numpy()
    for position, key in enumerate(sorted(key for key in after.keys() if "pixels" in key), 1):  # noqa: SIM118
        drawn = eyes[position - 1].pattern(serials, position)
        np.testing.assert_allclose(after[key].reshape(drawn.shape), drawn, atol=1e-6)
    assert position == len(eyes)


def test_a_version_is_checked(connect):
    unity, _ = connect()
    with pytest.raises(LayoutError, match="package_version='v3' is not a version"):
        unity.package_version = "v3"


GREY = np.arange(1, 21).reshape(4, 5)
RED = np.dstack([GREY, 0 * GREY, 0 * GREY])


@pytest.mark.parametrize(
    ("name", "pictures", "expected", "warns"),
    [
        ("GridSensor-OneHot", [RED], [GREY], False),
        ("StackingSensor_size2_GridSensor-OneHot", [0 * RED, RED], [0 * GREY, GREY], False),
        ("Radar", [RED], [GREY], True),
        ("Radar", [0 * RED], [0 * GREY], False),
        ("CameraSensor", [RED], [GREY / 3], False),
        ("GridWorldView", [np.dstack([GREY, 2 * GREY, 3 * GREY])], [2 * GREY], False),
    ],
)
def test_one_channel_is_a_grids_red_or_a_cameras_mean(recwarn, name, pictures, expected, warns):
    mapping = np.arange(len(pictures)).repeat(3).tolist() if pictures[1:] else ()
    sensor = camera((len(pictures), 4, 5), b"".join(map(png, pictures)), mapping, name=name)
    (found,) = decode(first([row(1, sensor)])).steps[NAME][0].obs[0]
    np.testing.assert_allclose(found * 255, expected, atol=1e-4)
    assert any("red alone" in str(each.message) for each in recwarn) == warns

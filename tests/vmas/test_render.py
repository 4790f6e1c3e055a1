import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ObservationNorm, RenameTransform
from torchrl.record import PixelRenderTransform, VideoRecorder

from torchrl_groupstack import make_unity_env
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.vmas.keys import SeatState
from torchrl_groupstack.vmas.render import Screen

BLUE, GREEN, RED = (31, 119, 180), (44, 160, 44), (214, 39, 40)


def drawn(state=SeatState.PLAYING, mask=True, **entries):
    entries = {"observation": [0.0], "seat_state": [state], "mask": mask} | entries
    seat = {key: torch.tensor(value)[None] for key, value in entries.items()}
    screen = Screen()
    screen.keep(TensorDict(team=TensorDict(seat, [1])), ["team"])
    return screen.render()


def where(picture, colour):
    return (picture[5:-5, 5:-5] == colour).all(-1)


@pytest.mark.parametrize("pixel_dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("scene", ["camera", "grid"])
def test_a_camera_is_shown_pixel_for_pixel(scene, pixel_dtype):
    with make_unity_env(LocalEnvironment(scene), pixel_dtype=pixel_dtype) as env:
        pixels = env.reset()["agents", "pixels"]
        picture = env.render(mode="rgb_array", env_index=1, agent_index_focus=None)
    expected = pixels[1, 0] if pixel_dtype == torch.uint8 else (pixels[1, 0] * 255).round()
    assert picture.dtype == np.uint8
    assert expected.max() > 100
    assert np.array_equal(picture[5:101:12, 5:125:12], expected.permute(1, 2, 0))


def test_bars_show_the_sign_and_the_size_of_each_number():
    bars = where(drawn(observation=[0.5, -3.0, 0.0, 3.4e38]), BLUE)
    up, down = bars[:64, 10:128:32].sum(0), bars[65:128, 10:128:32].sum(0)
    assert 0 < up[0] < down[1] < up[3]
    assert down[0] == up[1] == up[2] == down[2] == down[3] == 0


def test_gains_are_green_and_losses_red():
    for reward, colours in ((0.5, [True, False]), (-0.5, [False, True]), (0.0, [False, False])):
        picture = drawn(reward=[reward])
        assert [where(picture, colour).any() for colour in (GREEN, RED)] == colours


def test_each_state_has_a_frame_of_its_own():
    frames = [drawn(state, mask=False) for state in SeatState] + [drawn()]
    assert len({tuple(picture[2, 2]) for picture in frames}) == len(SeatState) + 1


def test_transforms_do_not_change_the_picture():
    plain, changed = (make_unity_env(LocalEnvironment("ball")) for _ in range(2))
    key = ("agents", "observation")
    changed = changed.append_transform(ObservationNorm(5.0, 2.0, in_keys=[key]))
    changed = changed.append_transform(RenameTransform([key], [("agents", "seen")]))
    for env in (plain, changed):
        torch.manual_seed(0)
        env.rollout(3)
    assert np.array_equal(plain.render(), changed.render())


def test_torchrls_recorder_gets_a_moving_picture_with_even_sides():
    env = make_unity_env(LocalEnvironment("duel"))
    recorder = VideoRecorder(None, "video", skip=1)
    env = env.append_transform(PixelRenderTransform(mode="rgb_array")).append_transform(recorder)
    env.rollout(4)
    video = torch.stack(recorder.obs[-4:])
    assert video.float().mean() > 100
    assert (video[0] != video[1]).any()
    assert video.shape[1] == 3
    assert video.shape[2] % 2 == video.shape[3] % 2 == 0


def test_a_wrong_area_is_refused():
    with make_unity_env(LocalEnvironment("ball")) as env:
        env.reset()
        with pytest.raises(LayoutError, match="from 0 to 11"):
            env.render(env_index=12)

"""Check an install that has the `learn` extra alone: it trains a build, and the model plays."""

import pkgutil
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torchrl_groupstack as groupstack
from torchrl_groupstack.errors import MissingExtraError
from torchrl_groupstack.standin import make_scene, mean_returns, record_demo, write_build
from torchrl_groupstack.unity import read_demos

NEED_UNITY = {"unity.mlagents", "unity.adapters.fast", "unity.adapters.ready", "standin.local"}
# The loop imports these only for --ray, and then names the extra.
NEED_RAY = {"learn.actors._ray", "learn.actors.cluster", "learn.actors.remote"}
# The last releases that run beside mlagents-envs.
HELD_BACK_TO = {"protobuf": (3, 20), "onnx": (1, 17), "tensorboard": (2, 20)}
SETTINGS = """
default_settings:
  trainer_type: ppo
  max_steps: 40000
  time_horizon: 64
  hyperparameters: {batch_size: 256, buffer_size: 2048, learning_rate: 0.003}
  network_settings: {hidden_units: 64, normalize: true}
"""


def modules_that_need_an_extra():
    for module in pkgutil.walk_packages(groupstack.__path__, f"{groupstack.__name__}."):
        name = module.name.partition(".")[2]
        try:
            if name not in NEED_RAY and not name.endswith("__main__"):
                import_module(module.name)
        except MissingExtraError:
            yield name


def main(folder):
    assert find_spec("mlagents_envs") is None
    assert "site-packages" in groupstack.__file__, "This must test an install, not the checkout."
    for name, last in HELD_BACK_TO.items():
        assert tuple(map(int, version(name).split(".")[:2])) > last, f"{name} is held back."
    assert (found := set(modules_that_need_an_extra())) == NEED_UNITY, found ^ NEED_UNITY

    with groupstack.make_unity_env(make_scene("ball")) as env:
        assert env.rollout(3)["agents", "observation"].shape == (12, 3, 1, 8)
    record_demo("ball", folder / "Expert.demo", episodes=2)
    assert read_demos(folder / "Expert.demo")["action"].shape == (100, 2)

    build = write_build("ball", folder, areas=64)
    (folder / "ball.yaml").write_text(SETTINGS)
    command = Path(sys.executable).with_name("groupstack-learn")
    subprocess.run([command, "ball.yaml", "--env", build, "--seed", "0"], cwd=folder, check=True)
    model = folder / "results" / "ppo" / "3DBall.onnx"
    (before,), (after,) = (mean_returns("ball", policy).values() for policy in ("random", model))
    assert after > 2 * before, (before, after)
    print(f"The model earns {after:.1f}, and random actions {before:.1f}.")
    print(*(f"{name} {version(name)}" for name in HELD_BACK_TO), sep=", ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

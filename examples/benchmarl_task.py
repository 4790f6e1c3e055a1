"""Train a Unity scene with BenchMARL: `python examples/benchmarl_task.py [mappo|qmix] [SCENE]`.

SCENE is a build's path or a stand-in scene's name. BenchMARL 1.5 pins an older TorchRL, so install
it with `pip install --no-deps benchmarl==1.5.2` and `pip install hydra-core`.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torchrl.collectors
import torchrl.modules

# BenchMARL imports the collector by its former name.
torchrl.collectors.SyncDataCollector = torchrl.collectors.Collector
# It gives QValueModule a spec with an agent dimension, which today's shape check counts twice.
torchrl.modules.QValueModule = partial(torchrl.modules.QValueModule, strict_shape=False)

from benchmarl.algorithms import MappoConfig, QmixConfig  # noqa: E402
from benchmarl.environments import TaskClass  # noqa: E402
from benchmarl.experiment import Experiment, ExperimentConfig  # noqa: E402
from benchmarl.models import MlpConfig  # noqa: E402

from torchrl_groupstack import FlattenBranches, make_unity_env, standin  # noqa: E402


class UnityTask(TaskClass):
    """`config` holds the arguments of `make_unity_env`, with `max_steps`, and `continuous`."""

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        # The scene decides how many areas there are, so `num_envs` has no say.
        options = {key: value for key, value in self.config.items() if key != "continuous"}
        options |= {"seed": seed, "device": device}
        return lambda: make_unity_env(**options).append_transform(FlattenBranches())

    def supports_continuous_actions(self):
        return self.config["continuous"]

    def supports_discrete_actions(self):
        return not self.config["continuous"]

    def max_steps(self, env):
        return self.config["max_steps"]

    def has_render(self, env):
        return True

    def group_map(self, env):
        return env.group_map

    def observation_spec(self, env):
        return self._in_each_group(env, "observation", "entities", "pixels")

    def info_spec(self, env):
        return self._in_each_group(env, "info")

    def action_mask_spec(self, env):
        return self._in_each_group(env, "action_mask")

    def state_spec(self, env):
        return None

    def action_spec(self, env):
        return env.full_action_spec_unbatched

    @staticmethod
    def env_name():
        return "unity"

    @staticmethod
    def _in_each_group(env, *names):
        spec = env.full_observation_spec_unbatched.clone()
        for group in env.group_map:
            for name in [key for key in spec[group] if not key.startswith(names)]:
                del spec[group][name]
            if spec[group].is_empty():
                del spec[group]
        return None if spec.is_empty() else spec


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", nargs="?", choices=("mappo", "qmix"), default="mappo")
    parser.add_argument("scene", nargs="?", default="sacrifice")
    parser.add_argument("--continuous", action="store_true", help="if the scene's actions are")
    parser.add_argument("--max-steps", type=int, default=50, help="the longest episode")
    parser.add_argument("--iterations", type=int, default=25)
    parser.add_argument("--video", action="store_true", help="of each evaluation; needs torchcodec")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarl"))
    options = parser.parse_args()

    source = options.scene
    if source in standin.SCENES:
        source = [sys.executable, "-m", standin.__name__, source]
    task = {"source": source, "max_steps": options.max_steps, "continuous": options.continuous}

    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames, config.max_n_iters, config.lr = None, options.iterations, 1e-3
    config.on_policy_collected_frames_per_batch = config.off_policy_collected_frames_per_batch = 960
    config.on_policy_minibatch_size, config.on_policy_n_minibatch_iters = 240, 4
    config.off_policy_n_optimizer_steps, config.off_policy_memory_size = 20, 50_000
    config.evaluation_interval, config.render, config.loggers = 960 * 5, options.video, ["csv"]
    options.out.mkdir(parents=True, exist_ok=True)
    config.save_folder = str(options.out)

    model = MlpConfig.get_from_yaml()
    model.num_cells = [64, 64]
    experiment = Experiment(
        task=UnityTask(Path(options.scene).stem, task),
        algorithm_config={"mappo": MappoConfig, "qmix": QmixConfig}[
            options.algorithm
        ].get_from_yaml(),
        model_config=model,
        seed=options.seed,
        config=config,
    )
    experiment.run()
    print(f"Mean return in the last batch: {experiment.mean_return:.2f}")


if __name__ == "__main__":
    main()

"""Train MAPPO on a stand-in scene, a Unity build, the Unity editor or a VMAS scenario.

With no arguments it learns to balance a ball, against a stand-in player in another process.
"""

import sys
from collections.abc import Iterator
from contextlib import closing

import torch
from mappo_envs import open_env, reference_returns
from mappo_options import Options, parse_options
from mappo_records import Run, episode_returns
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import EnvBase
from torchrl.modules import MultiAgentMLP
from tqdm import tqdm

from torchrl_groupstack import GroupStackError
from torchrl_groupstack.training import (
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    make_actor,
    make_critic,
    update_normalization,
)


class Learner:
    """One group's actor, centralised critic and PPO update."""

    def __init__(self, env: EnvBase, group: str, options: Options) -> None:
        self.group, self.options = group, options
        hidden = [options.width] * 2
        self.actor = make_actor(env, group, vector_network(env, group, hidden), hidden=hidden)
        self.critic = make_critic(env, group, hidden=hidden)
        self.advantage = DecisionGAE(group, self.critic, gamma=options.gamma, lmbda=options.lmbda)
        self.loss = MaskedPPOLoss(group, self.actor, self.critic, entropy_coeff=options.entropy)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), options.lr, foreach=True)

    def learn(self, steps: TensorDictBase, progress: float) -> None:
        self.optimizer.param_groups[0]["lr"] = self.options.lr * (1 - progress)
        rows = self.advantage(steps).select(self.group).flatten()
        for _ in range(self.options.epochs):
            for picked in torch.randperm(len(rows)).chunk(self.options.minibatches):
                losses = self.loss(rows[picked])
                self.optimizer.zero_grad()
                (
                    losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
                ).backward()
                for network in (self.actor, self.critic):
                    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                self.optimizer.step()
        update_normalization(self.loss, rows)

    def parts(self) -> dict:
        """What a checkpoint holds."""
        return {"actor": self.actor, "critic": self.critic, "optimizer": self.optimizer}


def vector_network(env: EnvBase, group: str, hidden: list[int]) -> MultiAgentMLP | None:
    """TorchRL's MLP where the group senses only vectors. None leaves the encoders to make_actor."""
    if any(len(shape) > 1 for shape in env.sensor_shapes[group]):
        return None
    n_agents, inputs = env.observation_spec[group, "observation"].shape[-2:]
    return MultiAgentMLP(
        inputs,
        hidden[-1],
        n_agents,
        centralized=False,
        share_params=True,
        num_cells=hidden[:-1],
        activate_last_layer=True,
    )


def train(
    env: EnvBase, learners: dict[str, Learner], options: Options, start: int = 0
) -> Iterator[TensorDictBase]:
    """Collect a batch, let every group learn from it, and yield it."""
    policy = TensorDictSequential(*(learner.actor for learner in learners.values()))
    collector = Collector(
        env,
        policy,
        frames_per_batch=options.horizon * env.batch_size.numel(),
        auto_register_policy_transforms=False,
    )
    try:
        for iteration, steps in zip(range(start, options.iterations), collector, strict=False):
            for learner in learners.values():
                learner.learn(steps, progress=iteration / options.iterations)
            yield steps
    finally:
        collector.shutdown(close_env=False)


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    run = Run(options)
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed + run.iteration)

    with open_env(options, seed=options.seed + run.iteration) as env:
        learners = {group: Learner(env, group, options) for group in env.group_map}
        run.attach({group: learner.parts() for group, learner in learners.items()})
        run.references = run.references or reference_returns(env, options)
        batches = train(env, learners, options, run.iteration)
        bar = tqdm(initial=run.iteration, total=options.iterations, unit="batch")
        try:
            with bar, closing(batches):
                for steps in batches:
                    run.record(steps.shape[-1], {g: episode_returns(steps, g) for g in learners})
                    bar.set_postfix(run.latest(), refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            print(f"Interrupted. To go on, pass --resume {options.out}")
        finally:
            run.save()

    run.draw()
    print(run.summary())
    for group, learner in learners.items():
        try:
            export_onnx(learner.actor, env, group, run.model_path(group))
        except GroupStackError as error:  # a VMAS team may have unequal bounds, say
            print(error, file=sys.stderr)
    print(
        f"Wrote {', '.join(sorted(path.name for path in options.out.iterdir()))} in {options.out}"
    )
    return 0 if run.iteration >= options.iterations else 130


if __name__ == "__main__":
    try:
        sys.exit(main())
    except GroupStackError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

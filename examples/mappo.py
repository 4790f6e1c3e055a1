"""Train MAPPO on a stand-in scene, a Unity build, the Unity editor or a VMAS scenario.

With no arguments it learns to balance a ball, against a stand-in player in another process.
All of the training is here. The flags and the run's files are in mappo_run.py.
"""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from mappo_run import Options, Run, load_checkpoint, parse_options
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, MarlGroupMapType, RewardSum, UnityMLAgentsEnv, VmasEnv
from torchrl.modules import MultiAgentMLP
from tqdm import tqdm

from torchrl_groupstack import GroupStackError, as_vmas, make_unity_env, standin
from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.learn.run.interrupts import Interrupts, StopSignal
from torchrl_groupstack.learn.run.storage import file_name
from torchrl_groupstack.standin.launching import player_command
from torchrl_groupstack.training import (
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    make_actor,
    make_critic,
    update_normalization,
)
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.link.failures import PlayerStoppedError
from torchrl_groupstack.vmas.keys import SeatState

SCENE_SHAPE = ("areas", "period", "max_step")  # the other options are faults and logs


def build_env(options: Options, arguments: dict, cleanup: ExitStack) -> EnvBase:
    """Every env has the VMAS keys, so nothing outside this function differs between them."""
    if options.vmas:
        return as_vmas(VmasEnv(options.vmas, **{"num_envs": 32, "max_steps": 100} | arguments))
    source, scene_options = options.build, dict(options.scene_option)
    if options.wrapper:
        cleanup.enter_context(wrappers_errors())
        if options.scene:  # TorchRL's wrapper launches no commands, so play the editor's part.
            port = arguments.setdefault("base_port", free_port())
            player = cleanup.enter_context(standin.launch(options.scene, port, **scene_options))
            cleanup.callback(player.terminate)
        return as_vmas(UnityMLAgentsEnv(source, **arguments), MarlGroupMapType.ALL_IN_ONE_GROUP)
    if options.scene:
        source = player_command(options.scene, scene_options)
    return make_unity_env(source, players=options.players, **arguments)


@contextmanager
def open_env(options: Options, seed: int) -> Iterator[EnvBase]:
    with ExitStack() as cleanup:
        try:
            env = build_env(options, {"seed": seed} | dict(options.env_option), cleanup)
        except GroupStackError:
            raise
        except (TypeError, AssertionError) as error:  # a wrong --env-option or VMAS scenario
            raise LayoutError(f"Cannot build the env: {error}") from error
        try:
            yield with_returns(env)
        finally:
            # TorchRL's wrapper raises if an error has closed it, which would hide that error.
            with suppress(Exception):
                env.close(raise_if_closed=False)


@contextmanager
def wrappers_errors() -> Iterator[None]:
    with needs_extra("unity"):
        from mlagents_envs import exception
    try:
        yield
    except exception.UnityCommunicatorStoppedException as error:
        raise PlayerStoppedError(str(error)) from error
    except exception.UnityEnvironmentException as error:
        raise LayoutError(f"Cannot build the env: {error}") from error


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def with_returns(env: EnvBase) -> EnvBase:
    sums = [(group, "episode_reward") for group in env.group_map]
    return env.append_transform(RewardSum(env.reward_keys, sums, ["_reset"] * len(sums)))


class Learner:
    """One group's actor, centralised critic and PPO update."""

    def __init__(self, env: EnvBase, group: str, options: Options) -> None:
        self.group, self.options = group, options
        n_agents = len(env.group_map[group])
        network = vector_network(env.sensor_shapes[group], n_agents, options.width)
        self.actor = make_actor(env, group, network, hidden=[options.width] * 2)
        self.critic = make_critic(env, group, hidden=[options.width] * 2)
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


def vector_network(sensors: list[tuple], n_agents: int, width: int) -> MultiAgentMLP | None:
    """TorchRL's MLP where the group senses only vectors. None leaves the encoders to make_actor."""
    if any(len(shape) > 1 for shape in sensors):
        return None
    return MultiAgentMLP(
        sum(shape[0] for shape in sensors),
        width,
        n_agents,
        centralized=False,
        share_params=True,
        num_cells=[width],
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


def episode_returns(steps: TensorDictBase, group: str) -> list[float]:
    """The return of each agent that played in an episode that ended in these steps.

    It is read at the end of the whole area's episode, so that the dead have been paid.
    """
    seats = steps["next", group]
    ended = steps["next", "done"].unsqueeze(-2) & (seats["seat_state"] > SeatState.PLAYING)
    return seats["episode_reward"][ended].tolist()


def reference_returns(env: EnvBase, options: Options) -> dict[str, dict[str, float]]:
    """What each group earns at random and, where the scene has one, with a scripted policy."""
    references: dict[str, dict[str, float]] = {}
    shaping = {name: value for name, value in options.scene_option if name in SCENE_SHAPE}
    for policy in ("random", "scripted") if options.scene in standin.LEARNABLE else ():
        returns = standin.mean_returns(options.scene, policy, **shaping)
        for (group, seats), behavior in product(env.group_map.items(), returns):
            if len(returns) == 1 or seats[0].startswith(behavior):
                references.setdefault(group, {})[policy] = returns[behavior]
    return references or untrained_returns(env, steps=min(2, options.iterations) * options.horizon)


@torch.no_grad()
def untrained_returns(env: EnvBase, steps: int) -> dict[str, dict[str, float]]:
    """A fresh actor is a random policy that obeys the action masks."""
    policy = TensorDictSequential(*(make_actor(env, group) for group in env.group_map))
    played = env.rollout(steps, policy, break_when_any_done=False)
    returns = {group: episode_returns(played, group) for group in env.group_map}
    return {group: {"random": fmean(values)} for group, values in returns.items() if values}


def export(folder: Path) -> None:
    """Write each group's model for Unity, from the folder's checkpoint alone."""
    checkpoint, names = load_checkpoint(folder), []
    if "specs" not in checkpoint:
        raise DataError(f"{folder} is from before --export. Pass it to --resume once.")
    width = checkpoint["options"]["width"]
    for group, stored in checkpoint["specs"].items():
        spec = AgentSpec.from_dict(stored)
        network = vector_network(spec.sensor_shapes, 2, width)  # A spec stands for a team of two.
        actor = make_actor(spec, group, network, hidden=[width] * 2)
        actor.load_state_dict(checkpoint["groups"][group]["actor"])
        names.append(file_name(group.replace(" ", "_"), taken=names))
        try:
            export_onnx(actor, spec, group, folder / f"{names[-1]}.onnx")
        except GroupStackError as error:  # Unity cannot run every VMAS policy.
            print(error, file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    if options.export:
        export(options.export)
        print(f"The models are in {options.export}")
        return 0
    run = Run(options)
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed + run.iteration)

    with Interrupts() as interrupts, open_env(options, seed=options.seed + run.iteration) as env:
        learners = {group: Learner(env, group, options) for group in env.group_map}
        run.attach(env, {group: learner.parts() for group, learner in learners.items()})
        run.references = run.references or reference_returns(env, options)
        batches = train(env, learners, options, run.iteration)
        bar = tqdm(initial=run.iteration, total=options.iterations, unit="batch")
        try:
            with bar, closing(batches):
                for steps in batches:
                    run.record(steps.shape[-1], {g: episode_returns(steps, g) for g in learners})
                    with interrupts.delayed():
                        bar.set_postfix(run.latest(), refresh=False)
                        bar.update()
        finally:  # also after a signal, the editor's Stop button, a lost player or a NaN
            interrupts.hold()
            run.save()
            export(options.out)
            run.report()
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PlayerStoppedError:
        print("The game stopped.")
    except (GroupStackError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        sys.exit(stop.exit_code if isinstance(stop, StopSignal) else 130)

"""Train MAPPO on a stand-in scene, a Unity build, the Unity editor or a VMAS scenario.

With no arguments it learns to balance a ball, against a stand-in player in another process.
The algorithm comes first: `Learner` and `train` are all of it. Then come the env, the returns that
are logged, the run's files, the flags, and `main`, which joins them.

The algorithm and the returns use public names alone. The rest borrows some internals, mostly
`groupstack-learn`'s for files, plots and signals. If you keep those in your copy, pin the version.
"""

import argparse
import math
import socket
import sys
import time
from argparse import Namespace as Options
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, MarlGroupMapType, RewardSum, UnityMLAgentsEnv, VmasEnv
from torchrl.modules import MultiAgentMLP
from tqdm import tqdm

from torchrl_groupstack import GroupStackError, as_vmas, make_unity_env, standin
from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.learn.config.flags import name_and_value
from torchrl_groupstack.learn.run.files import storage
from torchrl_groupstack.learn.run.interrupts import Interrupts
from torchrl_groupstack.learn.run.reporting import curves
from torchrl_groupstack.standin.launching import player_command
from torchrl_groupstack.training import (
    AgentSpec,
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    make_actor,
    make_critic,
    update_normalization,
)
from torchrl_groupstack.unity.link.failures import PlayerStoppedError

CHECKPOINT, FORMAT = "checkpoint.pt", 1
SAVE_EVERY = 10  # batches
PLAYING = 1  # in `seat_state`, whose higher values are endings
SOURCES = ("scene", "build", "editor", "vmas")
PATHS = ("out", "resume", "export")  # the options that a checkpoint does not keep
SCENE_SHAPE = ("areas", "period", "max_step")  # the other options are faults and logs


# Learning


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
        """Learn from `[areas, horizon]` steps. An area is one copy of the game."""
        self.optimizer.param_groups[0]["lr"] = self.options.lr * (1 - progress)
        # A row is one step of one area, with all of the group's agents, since the critic sees all.
        rows = self.advantage(steps).select(self.group).flatten()
        for _ in range(self.options.epochs):
            for picked in torch.randperm(len(rows)).chunk(self.options.minibatches):
                terms = self.loss(rows[picked])  # It skips the agents that were not asked to act.
                loss = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]
                self.optimizer.zero_grad()
                loss.backward()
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


# The env


def build_env(options: Options, arguments: dict, cleanup: ExitStack) -> EnvBase:
    """Every env has the VMAS keys, so nothing outside this function differs between them."""
    if options.vmas:
        return as_vmas(VmasEnv(options.vmas, **{"num_envs": 32, "max_steps": 100} | arguments))
    if options.wrapper:
        return build_wrapper(options, arguments, cleanup)
    source = options.build  # None is the editor.
    if options.scene:
        source = player_command(options.scene, dict(options.scene_option))
    return make_unity_env(source, players=options.players, **arguments)


def build_wrapper(options: Options, arguments: dict, cleanup: ExitStack) -> EnvBase:
    """TorchRL's own Unity env, for comparison."""
    cleanup.enter_context(wrappers_errors())
    if options.scene:  # It launches no commands, so play the editor's part.
        port = arguments.setdefault("base_port", free_port())
        player = standin.launch(options.scene, port, **dict(options.scene_option))
        cleanup.enter_context(player)
        cleanup.callback(player.terminate)
    return as_vmas(UnityMLAgentsEnv(options.build, **arguments), MarlGroupMapType.ALL_IN_ONE_GROUP)


@contextmanager
def open_env(options: Options, seed: int) -> Iterator[EnvBase]:
    with ExitStack() as cleanup:
        try:
            env = build_env(options, {"seed": seed} | dict(options.env_option), cleanup)
        except GroupStackError:
            raise
        except (TypeError, AssertionError) as error:  # a wrong --env-option or VMAS scenario
            raise OptionError(f"Cannot build the env: {error}") from error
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
        raise OptionError(f"Cannot build the env: {error}") from error


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def with_returns(env: EnvBase) -> EnvBase:
    """Sum each agent's rewards into `episode_reward`, afresh when its area resets."""
    sums = [(group, "episode_reward") for group in env.group_map]
    return env.append_transform(RewardSum(env.reward_keys, sums, ["_reset"] * len(sums)))


# Returns


def episode_returns(steps: TensorDictBase, group: str) -> list[float]:
    """The return of each agent that played in an episode that ended in these steps.

    It is read at the end of the whole area's episode, so that the dead have been paid.
    """
    seats = steps["next", group]
    ended = steps["next", "done"].unsqueeze(-2) & (seats["seat_state"] > PLAYING)
    return seats["episode_reward"][ended].tolist()


def reference_returns(env: EnvBase, options: Options) -> dict[str, dict[str, float]]:
    """What each group earns at random and, where the scene has one, with a scripted policy."""
    references: dict[str, dict[str, float]] = {}
    if options.scene in standin.LEARNABLE:
        shaping = {name: value for name, value in options.scene_option if name in SCENE_SHAPE}
        for policy in ("random", "scripted"):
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


def summarize(steps: TensorDictBase, groups: Iterable[str], history: list[dict]) -> dict:
    """The history's next row: the env steps so far, and each group's mean return and episodes."""
    by_group = {group: episode_returns(steps, group) for group in groups}
    ended = {group: returns for group, returns in by_group.items() if returns}
    return {
        "steps": steps.shape[-1] + (history[-1]["steps"] if history else 0),
        "returns": {group: fmean(returns) for group, returns in ended.items()},
        "episodes": {group: len(returns) for group, returns in ended.items()},
    }


def recent_returns(run: dict, batches: int = 5) -> dict[str, float]:
    """Each group's mean return over the last few batches in which episodes ended."""
    means = {}
    for group in run["groups"]:
        rows = [row for row in run["history"] if group in row["returns"]][-batches:]
        if rows:
            total = sum(row["returns"][group] * row["episodes"][group] for row in rows)
            means[group] = total / sum(row["episodes"][group] for row in rows)
    return means


# The run's files. A run is one plain dict, which is also its checkpoint.


def load_checkpoint(folder: Path) -> dict:
    return storage.read_checkpoint(folder / CHECKPOINT, FORMAT, "Pass an earlier run's folder.")


def begin(earlier: dict, env: EnvBase, learners: dict[str, Learner], options: Options) -> dict:
    """Start a run, or go on from an earlier one's history and weights."""
    if earlier:
        restore(learners, earlier["groups"])
    specs = {}  # what an export needs in place of the env
    for group in learners:
        try:
            specs[group] = AgentSpec.from_env(env, group).to_dict()
        except GroupStackError as error:  # A VMAS team may have unequal bounds, say.
            print(f"{group} will get no model. {error}", file=sys.stderr)
    kept = {name: value for name, value in vars(options).items() if name not in PATHS}
    game = (*SOURCES, "scene_option")
    is_same_game = earlier and all(earlier["options"][name] == kept[name] for name in game)
    references = earlier["references"] if is_same_game else {}
    return {
        "format": FORMAT,
        "options": kept,
        "history": earlier.get("history", []),
        "references": references or reference_returns(env, options),
        "groups": copy_weights(learners),
        "specs": specs,
    }


def copy_weights(learners: dict[str, Learner]) -> dict[str, dict]:
    states = {
        group: {name: part.state_dict() for name, part in learner.parts().items()}
        for group, learner in learners.items()
    }
    if not storage.is_finite(states):
        raise DataError("The weights became NaN. The last good ones are kept: lower --lr.")
    return storage.copy_to_cpu(states)


def restore(learners: dict[str, Learner], states: dict[str, dict]) -> None:
    problem = "The checkpoint was made for another env or --width"
    if states.keys() != learners.keys():
        raise DataError(f"{problem}: it has {list(states)}, not {list(learners)}.")
    try:
        for group, learner in learners.items():
            for name, part in learner.parts().items():
                part.load_state_dict(states[group][name])
    except RuntimeError as error:
        raise DataError(f"{problem}: {error}") from error


def export(run: dict, folder: Path) -> None:
    """Write each group's model for Unity. It needs no env."""
    if "specs" not in run:
        raise DataError(f"{folder} is from before --export. Pass it to --resume once.")
    width, names = run["options"]["width"], []
    for group, stored in run["specs"].items():
        spec = AgentSpec.from_dict(stored)
        network = vector_network(spec.sensor_shapes, 2, width)  # A spec stands for a team of two.
        actor = make_actor(spec, group, network, hidden=[width] * 2)
        actor.load_state_dict(run["groups"][group]["actor"])
        names.append(storage.file_name(group.replace(" ", "_"), taken=names))
        try:
            export_onnx(actor, spec, group, folder / f"{names[-1]}.onnx")
        except GroupStackError as error:  # Unity cannot run every VMAS policy.
            print(error, file=sys.stderr)


def report(run: dict, folder: Path) -> None:
    """Draw each group's curve, and print how far it has come."""
    recent, panels = recent_returns(run), []
    for group in run["groups"]:
        known = run["references"].get(group, {})
        rows = [row for row in run["history"] if group in row["returns"]]
        points = [(row["steps"], row["returns"][group]) for row in rows]
        panels.append(curves.Panel(group, {"MAPPO": points}, known, xlabel="env steps"))
        line = f"return {recent[group]:.2f}" if rows else "no episode ended"
        line += "".join(f", {policy} {value:.2f}" for policy, value in known.items())
        if rows and "scripted" in known:
            share = (recent[group] - known["random"]) / (known["scripted"] - known["random"])
            line += f" ({share:.0%} of the way from random to scripted)"
        print(f"{group}: {line}")
    curves.draw([panels], folder / "curve.png")
    print(f"Wrote {', '.join(sorted(path.name for path in folder.iterdir()))} in {folder}")
    if len(run["history"]) < run["options"]["iterations"]:
        print(f"To go on, pass --resume {folder}")


# The flags


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must not be negative or infinite, but is {text}")
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train MAPPO, and export the policy for Unity.")

    add = parser.add_argument_group("what to train on").add_mutually_exclusive_group().add_argument
    add("--scene", help="a stand-in scene, or a .demo or .trace file (default: ball)")
    add("--build", metavar="PATH", help="a Unity build")
    add("--editor", action="store_true", help="the Unity editor, once you press Play")
    add("--vmas", metavar="SCENARIO", help="a VMAS scenario, such as balance")

    add = parser.add_argument_group("how to reach it").add_argument
    add(
        "--wrapper",
        action="store_true",
        help="use TorchRL's UnityMLAgentsEnv, under as_vmas. It needs the unity extra, listens on "
        "every interface, restarts the scene when one agent ends, and fails on a new agent id",
    )
    add("--players", type=positive, default=1, metavar="N", help="run N players at once")
    pairs = {"type": name_and_value, "action": "append", "default": [], "metavar": "NAME=VALUE"}
    add("--env-option", help="an argument for the env, such as no_graphics=true", **pairs)
    add("--scene-option", help="an argument for the stand-in scene, such as areas=4", **pairs)

    add = parser.add_argument_group("learning").add_argument
    for name, kind, default, meaning in [
        ("iterations", positive, 30, "batches in the whole run"),
        ("horizon", positive, 128, "env steps in a batch"),
        ("epochs", positive, 4, "passes over each batch"),
        ("minibatches", positive, 4, "updates in each pass"),
        ("width", positive, 64, "units in each of the two hidden layers"),
        ("lr", amount, 3e-3, "first learning rate, which falls to 0"),
        ("gamma", amount, 0.97, "discount for each decision"),
        ("lmbda", amount, 0.9, "GAE's trace decay"),
        ("entropy", amount, 3e-3, "weight of the entropy bonus"),
        ("seed", int, 0, "seed of the game and the networks"),
        ("threads", positive, 1, "torch's CPU threads"),
    ]:
        add(f"--{name}", type=kind, default=default, help=f"{meaning} (default: {default})")

    add = parser.add_argument_group("files").add_argument
    add("--out", type=Path, metavar="FOLDER", help="where to write (default: runs/NAME-TIME)")
    add("--resume", type=Path, metavar="FOLDER", help="go on with a run, and with its options")
    add("--export", type=Path, metavar="FOLDER", help="write a run's models again, and stop")
    return parser


def parse_options(arguments: list[str] | None = None) -> Options:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.resume:
        stored = load_checkpoint(options.resume)["options"]
        if any(getattr(options, source) for source in SOURCES):
            stored = {name: value for name, value in stored.items() if name not in SOURCES}
            if not options.scene:
                del stored["scene_option"]
        parser.set_defaults(**stored, out=options.resume)
        options = parser.parse_args(arguments)
    if not any(getattr(options, source) for source in SOURCES):
        options.scene = "ball"

    if options.wrapper and options.vmas:
        parser.error("--wrapper is for Unity, and cannot go with --vmas")
    if options.players > 1 and (options.wrapper or options.vmas or options.editor):
        parser.error("--players needs --scene or --build, without --wrapper")
    if options.scene_option and not options.scene:
        parser.error("--scene-option needs --scene; for the others, use --env-option")

    name = Path(options.scene or options.build or options.vmas or "editor").stem
    options.out = options.out or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if options.out.is_file():
        parser.error(f"--out must be a folder, but {options.out} is a file")
    continues = options.resume and options.resume.resolve() == options.out.resolve()
    if (options.out / CHECKPOINT).exists() and not continues:
        parser.error(f"{options.out} holds a run already: pass it to --resume, or change --out")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    if options.export:
        export(load_checkpoint(options.export), options.export)
        print(f"The models are in {options.export}")
        return 0
    earlier = load_checkpoint(options.resume) if options.resume else {}
    start, folder = len(earlier.get("history", [])), options.out
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed + start)

    with Interrupts() as interrupts, open_env(options, seed=options.seed + start) as env:
        learners = {group: Learner(env, group, options) for group in env.group_map}
        run = begin(earlier, env, learners, options)
        folder.mkdir(parents=True, exist_ok=True)  # so that a bad --out fails before training
        batches = train(env, learners, options, start)
        bar = tqdm(initial=start, total=options.iterations, unit="batch")
        try:
            with bar, closing(batches):
                for steps in batches:
                    with interrupts.delayed():
                        run["groups"] = copy_weights(learners)
                        run["history"].append(summarize(steps, learners, run["history"]))
                        if len(run["history"]) % SAVE_EVERY == 0:
                            storage.write_checkpoint(folder / CHECKPOINT, run)
                        bar.set_postfix(recent_returns(run), refresh=False)
                        bar.update()
        finally:  # also after a signal, the editor's Stop button, a lost player or a NaN
            interrupts.hold()
            storage.write_checkpoint(folder / CHECKPOINT, run)
            export(run, folder)
            report(run, folder)
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # Windows gives a pipe a narrow code page.
    try:
        sys.exit(main())
    except PlayerStoppedError:
        print("The game stopped.")
    except (GroupStackError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        sys.exit(getattr(stop, "exit_code", 130))

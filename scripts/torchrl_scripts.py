"""Run TorchRL's own multi-agent scripts on Unity's stand-in, and print which of them finish.

    python scripts/torchrl_scripts.py path/to/rl

The files are not edited. `VmasEnv` is swapped for a function that builds our env, and the runs are
shortened through Hydra's command line or the tutorials' constants. It needs Linux or macOS, the
`scripts` extra, and a torchcodec that loads, for the videos.
"""

import argparse
import ast
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torchrl.envs
from loopback import hold_to_loopback
from mlagents_envs.exception import UnityEnvironmentException
from torchrl.envs import MarlGroupMapType, SerialEnv, StepCounter, UnityMLAgentsEnv

from torchrl_groupstack import as_vmas, make_unity_env
from torchrl_groupstack.standin import Sensor, Team, write_build

SCRIPTS = ("mappo_ippo", "maddpg_iddpg", "iql", "qmix_vdn", "sac")
CONFIGS = ("mappo", "ippo", "maddpg", "iddpg", "masac", "isac", "iql", "qmix", "vdn")
SHORT_SCRIPT = (
    "env.max_steps=20 collector.frames_per_batch=80 collector.n_iters=3 train.num_epochs=2 "
    "train.minibatch_size=40 logger.backend=csv eval.evaluation_interval=1 "
    "eval.evaluation_episodes=2"
)
SHORT_CONFIG = (
    "env.max_steps=20 env.vmas_envs=4 collector.frames_per_batch=80 collector.total_frames=240 "
    "train.minibatch_size=40 trainer.optim_steps_per_batch=2 trainer.progress_bar=false"
)
SHORT_TUTORIAL = {
    "max_steps": 20,
    "frames_per_batch": 80,
    "n_iters": 3,
    "num_epochs": 2,
    "minibatch_size": 40,
    "n_optimiser_steps": 2,
}
RATES = {"pay": 0.1, "pay_group": 0.05, "end_area": 0.01}


@dataclass
class Job:
    name: str
    path: str
    arguments: str = ""


def jobs():
    for name in ("multiagent_ppo", "multiagent_competitive_ddpg"):
        yield Job(f"tutorial {name}", f"tutorials/sphinx-tutorials/{name}.py")
    for name in SCRIPTS:
        path = f"sota-implementations/multiagent/{name}.py"
        yield Job(f"script {name}", path, SHORT_SCRIPT)
    for name in CONFIGS:
        path = "sota-implementations/multiagent_trainer/train.py"
        yield Job(f"trainer {name}", path, f"--config-name {name} {SHORT_CONFIG}")


def build_like(scenario, areas, continuous_actions):
    """A scene with the scenario's groups, and the sizes that the configurations have written in."""
    sizes = {"adversary": 2, "agent": 1} if scenario == "simple_tag" else {"Player": 3}
    actions = {"continuous": 2} if continuous_actions else {"continuous": 0, "branches": (9,)}
    teams = [
        Team(f"{name}?team={team}", size, [Sensor((16,), "rays")], grouped=True, **actions)
        for team, (name, size) in enumerate(sizes.items())
    ]
    return write_build("probe", tempfile.mkdtemp(dir="."), teams=teams, areas=areas, rates=RATES)


def direct(scenario, num_envs, continuous_actions, max_steps, device, seed=None, **_):
    build = build_like(scenario, num_envs, continuous_actions)
    return make_unity_env(build, max_steps=max_steps, device=device, seed=seed)


def wrapped(scenario, num_envs, continuous_actions, max_steps, device, seed=None, **_):
    build = build_like(scenario, 1, continuous_actions)

    def unity():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        return UnityMLAgentsEnv(build, base_port=port, seed=seed or 0, device=device)

    groups = MarlGroupMapType.ALL_IN_ONE_GROUP
    if scenario == "simple_tag":
        groups = {"adversary": ["agent_0", "agent_1"], "agent": ["agent_2"]}
    return as_vmas(SerialEnv(2, unity), groups).append_transform(StepCounter(max_steps))


WAYS = {"make_unity_env": direct, "as_vmas": wrapped}


def play(script, arguments, build_env, constants=SHORT_TUTORIAL):
    """Run a script with Hydra's `arguments`, or with none a tutorial with other `constants`."""
    sys.argv = [str(script), *arguments.split()]
    sys.path.insert(0, str(script.parent))
    with ExitStack() as cleanup:

        def make_env(**options):
            env = build_env(**options)
            cleanup.callback(close, env)
            return env

        torchrl.envs.VmasEnv = torchrl.envs.libs.vmas.VmasEnv = make_env
        if arguments:
            runpy.run_path(str(script), run_name="__main__")
        else:
            exec(with_constants(script, constants), {"__name__": "__main__"})


def forked(work, folder):
    """Run in a child, which has the imports already, with its output in `folder`."""

    def child():
        os.chdir(folder)
        with open("log.txt", "w") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        work()

    folder.mkdir(parents=True, exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode


def prepare():
    hold_to_loopback()
    for heavy in ("hydra", "matplotlib", "torch._dynamo", "torchrl.trainers.algorithms.configs"):
        import_module(heavy)
    torch.set_num_threads(1)
    os.environ.update(MPLBACKEND="agg", HYDRA_FULL_ERROR="1")


def close(env):
    with suppress(UnityEnvironmentException):  # TorchRL's wrapper cannot be closed twice.
        env.close(raise_if_closed=False)


def with_constants(tutorial, constants):
    tree = ast.parse(tutorial.read_bytes())
    for line in tree.body:
        if isinstance(line, ast.Assign) and (name := ast.unparse(line.targets[0])) in constants:
            line.value = ast.copy_location(ast.Constant(constants[name]), line.value)
    return compile(tree, tutorial, "exec")


def outcome(checkout, logs, job, way):
    folder = logs / f"{job.name} {way}".replace(" ", "-")
    if not (status := forked(partial(play, checkout / job.path, job.arguments, WAYS[way]), folder)):
        return "runs"
    lines = (folder / "log.txt").read_text("utf-8").splitlines()
    errors = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return f"FAILS: {errors[-1][:90] if errors else f'exit status {status}'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a clone of pytorch/rl")
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--way", choices=WAYS, help="run one column")
    parser.add_argument("--logs", type=Path, default=Path("runs/torchrl-scripts"))
    options = parser.parse_args()
    chosen = [job for job in jobs() if options.only in job.name]
    if not chosen:
        parser.error(f"no row has {options.only!r} in its name: {[job.name for job in jobs()]}")
    for job in chosen:
        if not (options.checkout / job.path).is_file():
            parser.error(f"{options.checkout} has no {job.path}. Pass a recent clone of pytorch/rl")

    prepare()
    run = partial(outcome, options.checkout.absolute(), options.logs.absolute())
    ways, failed = [options.way] if options.way else list(WAYS), False
    print(f"| what | {' | '.join(ways)} |\n|{'---|' * (len(ways) + 1)}", flush=True)
    for job in chosen:
        results = {way: run(job, way) for way in ways}
        failed |= set(results.values()) != {"runs"}
        print(f"| {job.name} | {' | '.join(results.values())} |", flush=True)
    print(f"\nTheir output is in {options.logs}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Install the last commit outside the checkout under each set of versions, and test it there.

Run: python scripts/matrix.py [CELL ...] [--tests PATH ...]

Python and a CPU build of torch come from conda-forge, so micromamba, mamba or conda must be on the
path. Everything else comes from pip, as it would for a user. It runs on Linux and macOS.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "torchrl_groupstack"


class Cell(NamedTuple):
    python: str
    torch: str
    torchrl: str
    mlagents: str | None = None  # With one, the `unity` extra is added, and the tests run.
    source: str = "wheel"
    extras: str = "learn"

    @property
    def is_forced(self):
        """Whether mlagents-envs refuses this Python, though it runs there."""
        return self.mlagents == "1.1.0" and self.python != "3.10.12"


CELLS = {
    "oldest": Cell("3.10.12", "2.8.0", "0.13.1", "1.1.0", extras="examples"),
    "py311-forced": Cell("3.11", "2.13.0", "0.15.0", "1.1.0"),
    "py312": Cell("3.12", "2.13.0", "0.14.1", "0.28.0", source="git", extras="ray,learn"),
    "py313": Cell("3.13", "2.14.1", "0.15.0", extras="examples"),
    "py314": Cell("3.14", "2.10.0", "0.14.1", source="git", extras="wandb"),
}

# The tests that lean hardest on other libraries' behaviour.
TESTS = """
    tests/test_private_names.py
    tests/stacking/test_cases.py
    tests/stacking/test_endings.py
    tests/stacking/test_real_unity.py
    tests/training/test_actor.py
    tests/training/test_advantage.py
    tests/training/test_export.py
    tests/training/test_masking.py
    tests/training/test_flat.py
    tests/learn/test_loop.py
    tests/learn/test_sac_and_signals.py::test_a_stored_sac_run_resumes_with_its_buffer_and_every_signal
    tests/decisions/test_policy.py
    tests/decisions/test_trainer.py
    tests/boundary/test_conformance.py
    tests/standin/test_local.py
    tests/link/test_environment.py
    tests/link/test_images.py
    tests/link/test_private_names.py
    tests/unity/test_steps.py
    tests/unity/test_torchrl.py
    tests/parallel/test_env.py::test_a_taken_port_stops_the_workers_that_did_start
    tests/parallel/test_restarts.py::test_players_killed_at_random_cost_only_their_open_episodes
    tests/parallel/test_collectors.py::test_multi_process_collectors_get_true_data_through_crashes[MultiAsyncCollector]
""".split()  # noqa: SIM905
RAY_TESTS = ["tests/parallel/test_collectors.py", "tests/learn/test_cluster.py"]
TEST_TOOLS = ["hypothesis", "psutil", "pytest", "pytest-timeout", "vmas"]


class Runner:
    """Runs commands in a folder, with their output in a log."""

    def __init__(self, folder, log):
        self.folder, self.log = folder, log
        self.variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
        log.write_text("")

    def __call__(self, *command):
        with self.log.open("a") as log:
            print("$", *command, file=log, flush=True)
            subprocess.run(
                command, cwd=self.folder, env=self.variables, stdout=log, stderr=log, check=True
            )


def take_snapshot(work):
    """Build a wheel of the last commit. Leave its tests, without the package that they import."""
    snapshot = work / "snapshot"
    for folder in (snapshot, work / "wheel"):
        shutil.rmtree(folder, ignore_errors=True)
    run = Runner(work, work / "wheel.log")
    run("git", "clone", "--quiet", ROOT, snapshot)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheel", snapshot)
    for name in (PACKAGE, "build", f"{PACKAGE}.egg-info"):
        shutil.rmtree(snapshot / name, ignore_errors=True)
    if (ROOT.parent / "shared").is_dir() and not (work / "shared").exists():
        (work / "shared").symlink_to(ROOT.parent / "shared")  # Unity's recordings.
    example = re.search(r"```python\n(.*?)```", (snapshot / "README.md").read_text(), re.DOTALL)
    (snapshot / "first_example.py").write_text(example[1])
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=snapshot, text=True).strip()
    (wheel,) = (work / "wheel").glob("*.whl")
    return snapshot, {"wheel": wheel.as_uri(), "git": f"git+file://localhost{snapshot}@{commit}"}


def fresh_python(run, work, cell, name):
    """Make an empty virtual environment over a kept one that has only Python and torch."""
    base = work / f"python-{cell.python}-torch-{cell.torch}"
    if not (base / "bin" / "python").exists():
        conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
        if conda is None:
            sys.exit("The matrix needs micromamba, mamba or conda, for its Pythons and torch.")
        wanted = f"python={cell.python}", f"pytorch={cell.torch}=cpu_*", "pip"
        run(conda, "create", "-y", "-p", base, "--override-channels", "-c", "conda-forge", *wanted)
    venv = work / name
    run(
        base / "bin" / "python",
        "-m",
        "venv",
        "--clear",
        "--system-site-packages",
        "--without-pip",
        venv,
    )
    return venv / "bin" / "python"


def stages(run, python, cell, url, tests):
    """Do each stage, after yielding its name."""
    minor = cell.torchrl.rpartition(".")[0]
    pins = [f"torch=={cell.torch}", f"torchrl=={cell.torchrl}", f"tensordict=={minor}.*"]
    install = [python, "-m", "pip", "install", "--no-compile", *pins]
    yield "the core install"
    run(*install, f"torchrl-groupstack @ {url}")
    run(python, "scripts/core_only.py")
    yield "training a build with `learn` alone"
    run(*install, f"torchrl-groupstack[learn] @ {url}")
    run(python, "scripts/learn_only.py")
    yield "the other extras"
    run(*install, f"torchrl-groupstack[{cell.extras}] @ {url}")
    if "examples" in cell.extras:
        run(python, "examples/mappo.py", "--iterations", "1")
    run(python, "-m", "pip", "list")
    if cell.mlagents is None:
        return
    yield "the install with mlagents-envs"
    mlagents = f"mlagents-envs=={cell.mlagents}"
    unforced = [] if cell.is_forced else [mlagents]
    run(*install, f"torchrl-groupstack[{cell.extras},unity] @ {url}", *unforced)
    if cell.is_forced:
        run(python, "-m", "pip", "install", "--no-deps", "--ignore-requires-python", mlagents)
    yield "the README's example"
    run(python, "first_example.py")
    yield "the tests"
    run(*install, *TEST_TOOLS)
    run(python, "-m", "pip", "list")
    tests = tests + RAY_TESTS if "ray" in cell.extras else tests
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)


def try_cell(name, work, snapshot, urls, tests):
    cell, run = CELLS[name], Runner(snapshot, work / f"{name}.log")
    start, stage = time.monotonic(), "getting Python and torch"
    try:
        python = fresh_python(run, work, cell, name)
        for stage in stages(run, python, cell, urls[cell.source], tests):  # noqa: B007
            pass
        passed, result = True, "passed"
    except (subprocess.CalledProcessError, FileNotFoundError):
        passed, result = False, f"FAILED in {stage}: see {run.log}"
    print(name, *cell, f"{result} ({time.monotonic() - start:.0f} s)", sep=" | ", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cells", nargs="*", help=f"some of {', '.join(CELLS)}; by default all")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="other tests to run")
    default = Path(tempfile.gettempdir()) / "torchrl-groupstack-matrix"
    parser.add_argument("--work", type=Path, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if unknown := set(options.cells) - set(CELLS):
        parser.error(f"no cell is named {unknown.pop()!r}")
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    snapshot, urls = take_snapshot(work)
    print("cell", *Cell._fields, "result", sep=" | ")
    passed = [
        try_cell(name, work, snapshot, urls, options.tests) for name in options.cells or CELLS
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

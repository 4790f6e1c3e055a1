"""Set up .venv, and run a task in it: `python run.py TASK [ARGUMENTS]`.

The tasks are demo, test, test-install, lint and docs.
The arguments go to the task's last command, as in `python run.py test tests/link -x`.
"""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")

# The extra that a task needs, and its commands.
TASKS = {
    "demo": ("examples", ["python examples/mappo.py"]),
    "test": ("dev", ["python -m pytest --numprocesses 2"]),
    "test-install": ("dev", ["python scripts/fresh_install.py"]),
    "lint": ("dev", ["ruff check .", "ruff format --check .", "mypy", "lint-imports"]),
    "docs": ("dev", ["mkdocs build --strict"]),
}


def call(command, *arguments):
    program, *words = command.split()
    if code := subprocess.call([PROGRAMS / program, *words, *arguments], cwd=ROOT):
        sys.exit(code)


def install(extra):
    """Install the project, unless its requirements are those of the last time."""
    wanted = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = VENV / f"has-{extra}"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing the {extra} extra into {VENV}. This can take some minutes.", flush=True)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(VENV, symlinks=os.name != "nt", with_pip=True)
    pip = "python -m pip install --quiet --constraint constraints.txt"
    call(pip, "torch")
    call(pip, "--editable", f".[{extra}]")
    if extra == "dev":
        call(pip, "--no-deps", "benchmarl==1.5.2")  # It pins an older TorchRL.
    stamp.write_bytes(wanted)


def main(task=None, *arguments):
    if task not in TASKS:
        sys.exit(__doc__)
    # Ctrl-C reaches the task too, which may need time to save.
    signal.signal(signal.SIGINT, lambda *_: None)
    extra, (*first, last) = TASKS[task]
    install(extra)
    for command in first:
        call(command)
    call(last, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Run `python run.py test` on Windows' own Python, under Wine. It needs wine and micromamba.

    python scripts/wine.py                      # links, processes, signals, paths and checkpoints
    python scripts/wine.py test tests/link -x   # or any other task and arguments of run.py

It copies the checkout into --work, and keeps the Python and the packages there for the next run.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = [
    "tests/test_windows.py",
    "tests/learn/test_checkpoints.py",
    "tests/learn/test_config.py",
    "tests/learn/test_loop.py::test_a_game_from_the_current_folder",
    "tests/learn/test_replacing.py",
    "tests/link/test_closing.py",
    "tests/link/test_environment.py",
    "tests/link/test_listening.py",
    "tests/parallel/test_pool.py",
    "tests/parallel/test_restarts.py::test_a_launch_that_fails_uses_up_a_restart",
    "tests/standin/test_own_game.py",
]

# Wine 8's gaps.
CONSTRAINTS = "pydantic==2.7.0\n"  # Later ones need bcryptprimitives.dll.
LIBRARIES = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1,concrt140,vcomp140"
PLUGIN = """
import collections, gc, socket, types, psutil

def listeners(_):
    return [
        types.SimpleNamespace(laddr=Address(*each.getsockname()[:2]), status=psutil.CONN_LISTEN)
        for each in gc.get_objects()
        if type(each) is socket.socket and each.fileno() != -1
        and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ]

Address = collections.namedtuple("Address", "ip port")
psutil.Process.net_connections = listeners  # Wine's tables name no process.
psutil.Process.name = lambda _: "unknown"
"""


def settings(work):
    python = f"Z:{work}/python"
    return os.environ | {
        "WINEPREFIX": str(work / "prefix"),
        "WINEPATH": f"{python};{python}/Library/bin",
        "WINEDEBUG": "-all",
        # No .NET and no browser, which Wine would download. Microsoft's C runtime, not Wine's.
        "WINEDLLOVERRIDES": f"mscoree,mshtml,winemenubuilder.exe=;{LIBRARIES}=n,b",
        "KMP_AFFINITY": "disabled",
        "OMP_NUM_THREADS": "1",
        "PIP_CONSTRAINT": f"Z:{work}/constraints.txt",
        "PIP_COMPILE": "0",
        "PYTEST_PLUGINS": "wine_gaps",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": f"Z:{work}/bytecode",
        "PYTHONPATH": "",
    }


def set_up(work):
    python = work / "python"
    if not (python / "python.exe").exists():
        source = ["--platform", "win-64", "--override-channels", "-c", "conda-forge"]
        create = ["micromamba", "create", "-qy", "--no-pyc", "-p", python, *source, "python=3.11"]
        subprocess.run(create, check=True)
        shutil.rmtree(python / "lib", ignore_errors=True)  # It would be mistaken for Lib.
    if not (work / "prefix").exists():
        wine(work, "winecfg", "-v", "win10")
    (python / "Lib" / "wine_gaps.py").write_text(PLUGIN)
    (work / "constraints.txt").write_text(CONSTRAINTS)


def copy_checkout(work):
    """Copy what git does not ignore. The copy has a .venv of its own, which stays."""
    copy = work / "checkout"
    copy.mkdir(exist_ok=True)
    for old in set(copy.iterdir()) - {copy / ".venv"}:
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)


def wine(work, *command):
    """Give the exit code. Under Wine, Python needs pipes for its input and output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options = {"cwd": work / "checkout", "env": settings(work)}
    with subprocess.Popen(["wine", *command], **options, **pipes) as process:
        relay = threading.Thread(target=show, args=[process.stdout])
        relay.start()
        try:
            return process.wait()
        finally:
            subprocess.run(["wineserver", "--kill"], **options)  # It ends our prefix's alone.
            relay.join()


def show(pipe):
    while chunk := pipe.read1():
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = Path(tempfile.gettempdir()) / "torchrl-groupstack-wine"
    parser.add_argument("--work", type=Path, default=default, help=f"default: {default}")
    parser.add_argument("task", nargs=argparse.REMAINDER, help="what run.py takes")
    options = parser.parse_args()
    for program in ("wine", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"Install {program} first.")
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    copy_checkout(work)
    set_up(work)
    task = options.task or ["test", "--numprocesses=0", *TESTS]
    sys.exit(wine(work, work / "python" / "python.exe", "run.py", *task))


if __name__ == "__main__":
    main()

"""What tests do one way on Windows, and another elsewhere."""

import os
import shlex
import sys

import psutil
import pytest

from torchrl_groupstack.standin.launching import write_exe

WINDOWS = os.name == "nt"
START_METHOD = "spawn" if WINDOWS else "fork"  # A fork saves importing torch.
posix = pytest.mark.skipif(WINDOWS, reason="needs POSIX's signals or fork")


def program(folder, code):
    """A build that runs this code, with os, subprocess, sys and time imported."""
    path, code = folder / "game", f"import os, subprocess, sys, time\n{code}"
    if WINDOWS:
        write_exe(path, code)
    else:
        path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-Sc", code])} "$@"')
        path.chmod(0o755)
    return path


def freeze(pid):
    """With its children, since on Windows a venv's python.exe only starts the real one."""
    process = psutil.Process(pid)
    for each in (process, *process.children(recursive=True)):
        each.suspend()

"""Install a wheel of the checkout with `learn` alone, in a new environment, and train there.

Run: python run.py test-install

The new environment borrows this one's torch, and nothing else, so no large file is downloaded.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BORROWED = {"torch", "sympy", "triton", "cuda", "nvidia"}  # Each is a name's first word.


def link_torch(folder):
    """pip counts what is in this folder as installed, but never changes it."""
    folder.mkdir()
    for package in distributions():
        if package.name.partition("-")[0] in BORROWED:
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (folder / name).exists():
                    (folder / name).symlink_to(package.locate_file(name))


def copy_source(folder):
    """A build in the checkout would pack whatever an earlier one left in `build/`."""
    shutil.copytree(ROOT / "torchrl_groupstack", folder / "torchrl_groupstack")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)


def main(work):
    def run(*command):
        subprocess.run(command, cwd=work, env={**os.environ, "PYTHONPATH": ""}, check=True)

    venv.create(work / "venv", symlinks=True)
    paths = sysconfig.get_paths(vars={"base": work / "venv"})
    link_torch(work / "torch")
    Path(paths["purelib"], "torch.pth").write_text(str(work / "torch"))
    copy_source(work / "source")

    pip, python = (sys.executable, "-m", "pip", "--quiet"), Path(paths["scripts"], "python")
    run(*pip, "wheel", "--no-deps", work / "source")
    (wheel,) = work.glob("*.whl")
    pins = "--constraint", ROOT / "constraints.txt"
    run(*pip, "--python", python, "install", "--no-compile", *pins, f"{wheel}[learn]")
    run(python, ROOT / "scripts" / "learn_only.py")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

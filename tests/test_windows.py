"""Windows' console, its code pages and its hold on open files."""

import io
import os
import subprocess
import sys
import threading

import onnxruntime
import psutil
import pytest
import torch
import yaml

from tests.learn.conftest import SMALL
from tests.systems import WINDOWS, program
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.learn.command import main
from torchrl_groupstack.learn.config import loading
from torchrl_groupstack.standin import write_build
from torchrl_groupstack.training import files
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link.launcher import find_program

windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows")
ODD = "it's 100%PATH% & 球"

# The command, in a console of its own. The file `now` makes the console send an event.
IN_A_CONSOLE = """
import ctypes, os, sys, threading, time
from torchrl_groupstack.learn.command import main

def send(event, kernel=ctypes.windll.kernel32):
    while not os.path.exists("now"):
        time.sleep(0.05)
    if event == 2 or not kernel.GenerateConsoleCtrlEvent(event, 0):  # No call closes a console.
        thread = kernel.CreateThread(None, None, kernel.CtrlRoutine, event, 0, None)
        kernel.WaitForSingleObject(thread, -1)
    if event == 2:  # As Windows does, once the handlers have returned.
        os._exit(99)

ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # A test runner may ignore Ctrl-C.
threading.Thread(target=send, args=[int(sys.argv[1])], daemon=True).start()
sys.exit(main(sys.argv[2:]))
"""


@windows
@pytest.mark.parametrize(
    ("event", "codes"), [(0, [130]), (1, [149]), (2, [99, 149])], ids=["c", "break", "close"]
)
def test_the_console_ends_a_run_with_a_model_and_no_player(tmp_path, event, codes):
    folder = tmp_path / ODD
    build = write_build("ball", folder)
    (folder / "game.yaml").write_text(
        yaml.safe_dump({"default_settings": SMALL | {"max_steps": 10**9}})
    )
    with subprocess.Popen(
        [sys.executable, "-c", IN_A_CONSOLE, str(event), "game.yaml", f"--env={build}.exe"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        creationflags=subprocess.CREATE_NO_WINDOW,
    ) as command:
        try:
            shown = b""
            while b"reward" not in shown:
                shown += (line := command.stdout.readline())
                assert line, shown
            family = psutil.Process(command.pid).children(recursive=True)
            (folder / "now").touch()
            shown += command.communicate(timeout=120)[0]
        finally:
            command.kill()
    assert command.returncode in codes, shown
    assert b"Traceback" not in shown
    run = folder / "results/ppo"
    assert torch.load(run / "3DBall/checkpoint.pt", weights_only=True)["step"] >= 200
    assert onnxruntime.InferenceSession((run / "3DBall.onnx").read_bytes()).get_inputs()
    assert len(family) > 1
    assert not psutil.wait_procs(family, timeout=5)[1]


def test_a_save_waits_for_a_viewer_to_close_the_file(tmp_path):
    path = tmp_path / "curve.png"
    path.write_bytes(b"old")
    closer = threading.Timer(0.1, path.open("rb").close)
    closer.start()
    files.write_atomically(path, b"new")
    closer.join()
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"new"}


@windows
def test_a_file_that_a_viewer_keeps_open_is_saved_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", [0])
    path = tmp_path / "checkpoint.pt"
    path.write_bytes(b"old")
    with path.open("rb"), pytest.raises(PermissionError, match="Another program holds"):
        files.write_atomically(path, b"new")
    assert (path.read_bytes(), files.last_written(path).read_bytes()) == (b"old", b"new")


def test_a_build_gets_its_arguments_as_they_were_written(tmp_path, free_port):
    folder, words = tmp_path / ODD, ['say "%PATH%" & ^', "C:\\a b\\"]
    build = write_build("solo", folder, name="v1.2 球")
    FastUnityEnvironment(build, 0, free_port, log_folder=folder, additional_args=words).close()
    log = folder / "Player-0.log"
    assert f"{log} {' '.join(words)}" in log.read_text("utf-8")


def test_the_game_is_told_from_an_installer_in_its_folder(tmp_path):
    for name in ("DXSetup.exe", "Game.exe"):
        (tmp_path / name).touch()
    (tmp_path / "Game_Data").mkdir()
    for path in (tmp_path, tmp_path / "Game.EXE"):
        assert find_program(path, "win32") == tmp_path / "Game.exe"


@windows
def test_a_crash_has_the_code_that_people_search_for(tmp_path, free_port):
    build = program(tmp_path, "os._exit(0xC0000005 - 2**32)")
    with pytest.raises(PlayerError, match="exited with code 0xc0000005"):
        FastUnityEnvironment(build, base_port=free_port)


def test_the_check_prints_any_name_into_a_pipe_with_a_code_page(tmp_path):
    build = write_build("mimic", tmp_path, teams=[{"name": "球?team=0"}])
    done = subprocess.run(
        [sys.executable, "-m", "torchrl_groupstack.check", build, "--steps=2", "--warmup-steps=0"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert rb"\u7403?team=0" in done.stdout


def test_the_command_prints_any_name_into_such_a_pipe(monkeypatch):
    """As `--evaluate` does, in its table."""
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(loading, "as_yaml", lambda _: "球")
    assert main(["--scene=ball", "--print-config"]) == 0
    assert pipe.buffer.getvalue() == rb"\u7403"

import subprocess
import sys

import pytest

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import MissingExtraError


def run(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_importing_the_package_loads_nothing_heavy():
    loaded = run("import sys, torchrl_groupstack; print(*sys.modules)").split()
    assert "torchrl_groupstack" in loaded
    assert not {"torch", "mlagents_envs", "grpc", "numpy"}.intersection(loaded)


def test_a_missing_extra_is_named():
    code = """
import sys
sys.modules["mlagents_envs"] = None
try:
    from torchrl_groupstack.unity import FastUnityEnvironment
except ImportError as error:
    print(error)
"""
    assert 'pip install ".[unity]"' in run(code)


def test_a_protobuf_that_is_too_new_counts_as_a_missing_extra():
    with pytest.raises(MissingExtraError, match="Descriptors cannot"), needs_extra("unity"):
        raise TypeError("Descriptors cannot be created directly.")

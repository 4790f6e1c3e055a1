"""These fail when mlagents-envs moves a private name that `unity/mlagents.py` relies on."""

import inspect
import re
import sys

import pytest
from mlagents_envs import registry
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.registry.remote_registry_entry import RemoteRegistryEntry
from mlagents_envs.registry.unity_env_registry import UnityEnvRegistry

from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.unity import mlagents

STOCK = inspect.getsource(UnityEnvironment)


def test_every_name_we_read_or_write_is_still_used():
    for name in ("_update_state", "_side_channel_manager"):
        assert re.search(rf"self\.{name}\b", STOCK)


def test_every_public_method_is_replaced():
    public = {name for name in vars(UnityEnvironment) if re.match("[a-z]", name)}
    assert "step" in public
    assert public <= vars(mlagents.GameEnvironment).keys()


@pytest.fixture
def local_registry(monkeypatch):
    """A registry that never touches the network."""
    entries = UnityEnvRegistry()
    urls = ("file:linux", "file:darwin", "file:win32")
    entries.register(RemoteRegistryEntry("Ball", 1, "", *urls, ["--scene", "Ball"]))
    entries.register(RemoteRegistryEntry("Nowhere", 1, "", None, None, None))
    monkeypatch.setattr(registry, "default_registry", entries)


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
def test_a_registered_build(local_registry, monkeypatch, system):
    monkeypatch.setattr(registry.binary_utils, "get_local_binary_path", lambda *given: given)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        found = mlagents.registered_build("Ball")
    assert found == (("Ball", f"file:{system}"), ["--scene", "Ball"])


@pytest.mark.parametrize(
    ("name", "problem"),
    [("Bal", r"It has \['Ball', 'Nowhere'\]"), ("Nowhere", "no download"), ("Ball", "offline")],
)
def test_a_registered_build_that_cannot_be_had(local_registry, monkeypatch, name, problem):
    def download(name, url):
        raise OSError("offline")

    monkeypatch.setattr(registry.binary_utils, "get_local_binary_path", download)
    with pytest.raises(PlayerError, match=problem):
        mlagents.registered_build(name)

import tempfile

import psutil
import pytest

from tests.parallel.arena import Arena


def holdings():
    """This process's listening ports, and its children but for multiprocessing's own helpers."""
    me = psutil.Process()
    ports = {each.laddr.port for each in me.net_connections() if each.status == "LISTEN"}
    helpers = ("resource_tracker", "torch_shm_manager")
    children = {
        child.pid
        for child in me.children()
        if child.status() != psutil.STATUS_ZOMBIE
        and not any(helper in " ".join(child.cmdline()) for helper in helpers)
    }
    return ports | children


@pytest.fixture
def arena(tmp_path, monkeypatch):
    """Every test that uses it also checks that no player, worker or port is left."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, arena = holdings(), Arena(tmp_path)
    yield arena
    left = arena.players()
    for player in left:
        player.kill()
    assert left == []
    assert holdings() <= before

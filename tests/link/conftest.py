import threading

import psutil
import pytest

from tests.link.puppet import Puppet, listening
from torchrl_groupstack.unity import FastUnityEnvironment


@pytest.fixture
def nothing_left(free_port):
    """A check that no process, thread or port of a link has outlived it."""

    def running():
        threads = {thread for thread in threading.enumerate() if thread.name == "unity-link"}
        return threads | set(psutil.Process().children(recursive=True))

    def check():
        assert running() <= before
        assert not listening(free_port)

    before = running()
    return check


@pytest.fixture
def connect(free_port, nothing_left):
    """Give an environment that waits as for the editor, and the puppet that plays it."""
    opened = []

    def connect(*script, handshake=None, dial="127.0.0.1", **options):
        puppet = Puppet(free_port, *script, handshake=handshake, host=dial)
        opened.append(puppet)
        opened.append(FastUnityEnvironment(base_port=free_port, **options))
        return opened[-1], puppet

    yield connect
    for each in reversed(opened):
        each.close()
    nothing_left()

import gc
import socket
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch and TorchRL.


def shared_folder(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"Unity's {name} are not part of the repository; expected in ../shared/{name}")
    return SHARED / name


@pytest.fixture(scope="session")
def recordings():
    return shared_folder("recordings")


@pytest.fixture(scope="session")
def traces():
    return shared_folder("traces")


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

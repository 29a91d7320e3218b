import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from .kernels import arithmetic
from .support.pool import RARE_COLLECTIONS, close_pools

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 200)),
    phases=list(Phase) if os.environ.get("PROPERTY_SHRINKING") != "0" else [Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")
gc.set_threshold(*RARE_COLLECTIONS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def faster_interpreter(request, monkeypatch):
    """Not for the quick tests: they try each Triton release, so they run the interpreter that users get."""
    if not request.node.get_closest_marker("quick"):
        arithmetic.speed_up(monkeypatch)


def pytest_collection_modifyitems(items):
    """Tests in one process go first: in CI, the job on the oldest torch then has the other core."""
    items.sort(key=lambda item: hasattr(item.function, "ranks"))


def pytest_sessionfinish():
    close_pools()

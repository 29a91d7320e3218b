import pytest
import torch


@pytest.fixture(autouse=True)
def new_tensors_hold_nan():
    """Makes an element that no program writes fail its test."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)

"""Views whose elements overlap or lie apart keep their meaning when they are split."""

import pytest
import torch

from tests.support.checks import check_function, last_report
from tests.support.pool import extended, on_ranks


def windows(mark, x):
    return (mark(x, "tp", None, None) * 2).unfold(1, 3, 1).sin()


def written_diagonal(mark, x):
    y = mark(x, "tp", None, None).sin()
    y.diagonal(1, 1, 2).mul_(3)
    return y, y.diagonal(0, 1, 2)


def diagonal_of_a_broadcast(mark, x):
    rows = mark(x, "tp", None, None)[:, :1].cos().expand(-1, 4, -1)
    return rows.diagonal_scatter(x[:, 0], 0, 1, 2)


def windows_of_windows_read_by_strides(mark, x):
    windows = mark(x, "tp", None, None).sin().unfold(1, 2, 1).unfold(2, 3, 1)
    return windows.as_strided((2, 3), (5, 2)) + windows.sum()


OTHERS = (written_diagonal, diagonal_of_a_broadcast, windows_of_windows_read_by_strides)


@pytest.mark.parametrize("function", [windows, *map(extended, OTHERS)])
@on_ranks(2)
def test_values_and_gradients(function):
    check_function(function, torch.randn(3, 4, 4))
    assert not [note for note in last_report().fallbacks if "as_strided" not in note.name]

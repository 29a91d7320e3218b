"""Autograd's record of which tensor a view was taken of."""

import torch


def base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base

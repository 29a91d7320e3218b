"""One use of a fusion, described by its sizes. Tuning, benchmarks and offline compiles all run these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .runtime import Runner

Forward = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """Its fields are numbers, strings and tuples of numbers, so that it can be stored as JSON."""

    name: ClassVar[str]
    has_a_rival: ClassVar[bool] = True  # whether a graph without the fusion runs Inductor's code for `plain`

    dtype: str = "bfloat16"
    training: bool = False  # forward and backward, since a fusion replaces both or neither

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @abstractmethod
    def inputs(self, device: torch.device) -> list[Tensor]:
        """Random, stored as a model stores them. In training, those with a gradient have `requires_grad`."""

    @abstractmethod
    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Forward as a model writes it. It also runs in fp64, under autograd and under Inductor."""

    @abstractmethod
    def fused(self, runner: Runner, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results of `plain`, then in training the inputs' gradients, given `grads` for those results.

        It calls the launchers with `runner` and reads no values, so it also takes meta tensors.
        """

    def baselines(self) -> Mapping[str, Forward]:
        """Other ways to compute `plain`, beside eager and Inductor, each compiled if it needs that."""
        return {}

    @property
    @abstractmethod
    def flops(self) -> int:
        """Of the products that the results need, without any that are recomputed."""

    @property
    @abstractmethod
    def moved_bytes(self) -> int:
        """The least that must be read from memory and written to it."""

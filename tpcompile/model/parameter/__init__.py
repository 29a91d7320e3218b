"""`GlobalTensor`, the type of a sharded parameter. Importing the modules registers what each op means."""

from . import attributes, gathering, pointwise, reductions, storing, traced  # noqa: F401
from .base import GlobalTensor

__all__ = ["GlobalTensor"]

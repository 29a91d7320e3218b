"""Layouts and the reshard planner. Nothing here imports torch."""

# ruff: noqa: F401

from .layout import Layout, Reduction
from .planner import Step, plan_reshard
from .sizes import Shape, Size
from .split import Axis, Coordinate, Digit, Inexpressible, Split, coordinates

"""Layouts and the reshard planner. Nothing here imports torch."""

from .layout import Layout, Reduction
from .planner import Step, plan_reshard
from .sizes import Shape, Size
from .split import Axis, Coordinate, Digit, Inexpressible, Split, coordinates

__all__ = [
    "Axis",
    "Coordinate",
    "Digit",
    "Inexpressible",
    "Layout",
    "Reduction",
    "Shape",
    "Size",
    "Split",
    "Step",
    "coordinates",
    "plan_reshard",
]

"""Decides what carries each mesh axis's collectives, and lowers them to it."""

from torch import fx

from ..report import Note, Phase
from .program import Program


def choose_transport(program: Program) -> None:
    if program.options.transport == "peer":
        reason = "peer memory is not available, so the process group is used"
        program.report.fallbacks.append(Note("transport", reason))


def lower_transport(program: Program, half: fx.Graph, phase: Phase) -> None:
    """Runs last, on a half whose collectives are in their final order."""

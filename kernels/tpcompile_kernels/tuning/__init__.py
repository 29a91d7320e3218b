"""Decides by measurement whether a fusion pays, and with which tiles."""

# ruff: noqa: F401

from ..runtime.table import Verdict
from .tuner import Tuner

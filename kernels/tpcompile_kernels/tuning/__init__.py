"""Decides by measurement whether a fusion pays, and with which tiles."""

# ruff: noqa: F401

from tpcompile_kernels.runtime.table import Verdict
from tpcompile_kernels.tuning.tuner import Tuner

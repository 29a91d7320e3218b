"""Turns the command line's MODEL into a model and example inputs."""

from .loader import Loaded, load

__all__ = ["Loaded", "load"]

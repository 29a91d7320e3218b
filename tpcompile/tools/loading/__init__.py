"""Turns the command line's MODEL into a model and example inputs."""

from .loader import LoadedModel, load

__all__ = ["LoadedModel", "load"]

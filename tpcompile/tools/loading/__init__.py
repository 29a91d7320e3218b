"""Turns the command line's MODEL into a model and example inputs."""

"""Rewrites of Dynamo's graph, and wrappers of the compiled call."""

"""Test support: a simulated mesh, the rule validator and sample models."""

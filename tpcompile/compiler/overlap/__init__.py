"""Hides communication behind compute: cuts the tokens into parts, and orders each half of the graph."""

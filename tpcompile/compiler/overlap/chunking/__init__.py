"""Cuts the tokens into parts, so that one part's collective overlaps another's compute."""

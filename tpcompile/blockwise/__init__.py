"""Attention over a few blocks of queries at a time, whose mask is a formula and never a whole tensor."""

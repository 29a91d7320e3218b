"""Recognises a mixture of experts by its dataflow, and puts the ops of `tpcompile.experts` in its place."""

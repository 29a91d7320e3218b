"""`tpcompile demo`: trains a small Transformer on ranks of its own."""

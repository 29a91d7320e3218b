"""`tpcompile verify`: runs a model sharded and unsharded, and finds the first op that differs."""

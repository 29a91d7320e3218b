"""`tpcompile verify`: runs a model sharded and whole, and finds the op at which they part."""

"""`tpcompile explain`: what each rank would do, found in one process with no GPU and no weights."""

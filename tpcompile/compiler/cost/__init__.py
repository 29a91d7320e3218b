"""The cost model: how long ops and collectives take on a machine, and the memory that they need."""

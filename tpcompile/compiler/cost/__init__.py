"""The cost model, in seconds and bytes of memory.

`machine` has the two formulas, for an op and for a collective, and `products` counts FLOPs. `ops` applies
them to a graph, for overlap and `explain`, and `reference` to the choice of layouts and plans. `memory`
follows a graph's buffers.
"""

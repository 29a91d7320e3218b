"""Takes over the collectives of a model that something else has sharded, such as DTensor.

Such a graph is one rank's already. Its collectives become the moves that `reshard` would have made, so the
later passes treat both kinds of graph alike.
"""

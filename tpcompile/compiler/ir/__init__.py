"""The program that the passes share, the data on its nodes, and the plan of its collectives."""

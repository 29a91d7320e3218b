"""What the ranks compare at each call of a graph."""

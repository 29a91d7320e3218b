"""Chooses layouts: of the weights, where there is no plan, and of every other tensor."""

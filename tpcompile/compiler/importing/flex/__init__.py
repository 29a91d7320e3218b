"""Lets the passes split FlexAttention. An op with a rule stands in for it until the graph is one rank's."""

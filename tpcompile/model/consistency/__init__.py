"""What the ranks compare at `parallelize`, and where a model runs uncompiled."""

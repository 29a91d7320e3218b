"""Each fusion finds its pattern, accounts for every argument, or declines.

Every replacement is an equality that holds by itself. So a backward that is not recognised stays as it
was, and is slower but still right.
"""

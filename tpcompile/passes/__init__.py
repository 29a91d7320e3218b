"""The compiler's passes. `pipeline.py` lists them in order."""

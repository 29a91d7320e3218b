"""The compiler. `pipeline.py` lists its stages in order."""

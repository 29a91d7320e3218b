"""Whole scripts: what happens around the compiled graphs means what it means on one device."""

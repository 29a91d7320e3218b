"""Brings AOTAutograd's joint graph into the form that the other passes expect."""

"""Ways to look at what the compiler did."""

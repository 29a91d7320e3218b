"""The commands, and the dumps and the page that show what the compiler did."""

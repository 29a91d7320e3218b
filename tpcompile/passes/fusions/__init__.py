"""One file per kernel family. Each finds its pattern, accounts for every argument, or declines."""

"""The files that `traind init` copies."""

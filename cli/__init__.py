"""The `traind` command."""

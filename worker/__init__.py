"""A rank's life, whatever loop it runs: how it starts, finds the others and talks to the daemon.

The fork server forks the launcher and the writer, and the launcher forks the ranks. Each rank makes
a `Session`, and hands it to a training loop. This folder builds on `state` and `core`, and knows
nothing of models, datasets or optimizers.
"""

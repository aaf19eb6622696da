"""FSDP2 for the config's loop: each rank has some rows of every weight and of its optimizer state.

The loop sees only `ShardedPasses`, which stands in for the passes of `parallel`.
"""

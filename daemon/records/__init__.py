"""What the store says about a run: its journal, checkpoints, metrics, events and status.

All of it also works with no daemon running, which is how the CLI reads a stopped run. It uses
`history/` and `traind.core`, and knows nothing of processes or of the cluster.
"""

"""What only the leading daemon does: it decides when ranks start, stop and save.

`Supervisor` runs one `Attempt` after another. `Commands` turns requests into wishes and orders, and
`Checkpointer` commits snapshots. They share the facts in `Run`. This folder reaches processes only
through `node/` and `cluster/`, and the store through `records/`.

A SIGTERM takes this path: `api/server.py` announces it to the `Departure`, which makes `Run` wish
to leave. `Attempt` orders the ranks to exit, and hears `Staged` and `Copied` from them.
`Leader.take_snapshot` hands the snapshot to the `Checkpointer`, which has the nodes write it and
commits the manifest. `Supervisor` waits for that, records the end, and exits with 75.
"""

"""What only the leading daemon does: it decides when ranks start, stop and save.

`Supervisor` runs one `Attempt` after another. `Commands` turns requests into wishes and orders, and
`Checkpointer` commits snapshots. They share the facts in `Run`. This folder reaches processes only
through `node/` and `cluster/`, and the store through `records/`.

A SIGTERM takes this path to a committed checkpoint:

1. `Departure` (`notices/departure.py`) gets the signal, and calls `drain` in `run.py`. That sets
   `Wishes.leaving` and wakes the attempt.
2. `Attempt` sees the wish, and sends rank 0 an `exit` order.
3. At the next `Session.boundary` (`worker/session.py`) all ranks learn of it. Rank 0 sends `Staged`
   to say what the slot will hold. Each rank copies its share there, sends `Copied`, and leaves.
4. After the last `Copied`, `Leader.accept_snapshot` hands the snapshot to the `Checkpointer`.
5. `Checkpointer._write_and_commit` has each node's writer (`worker/writer.py`) store its shards.
   Then it checks the fence, and `Catalog.commit` puts the manifest into the store.
6. `Supervisor._save_and_end` waits for that commit, and the daemon exits with 75.
"""

"""Any named objects, to bytes and back.

A `Registry` names the objects. A `Stager` copies their state into a buffer in memory, a `Writer`
turns that into files, and `restore` reads either back. This folder builds on `core` alone, and
knows nothing of configs, training loops or the daemon's orders.
"""

"""This machine's part in a run: the fork server, the ranks, the writer and the snapshot buffers.

It carries out the requests in `requests.py` and reports what the ranks say. It decides nothing,
commits nothing, and imports nothing else of the daemon.
"""

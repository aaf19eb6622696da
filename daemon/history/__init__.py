"""Metric history: stored in segments, indexed in SQLite, and thinned for charts.

`History` is the way in. It touches only the store's `history/` folder and this node's cache file.
"""

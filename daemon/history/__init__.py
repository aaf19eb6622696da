"""Metric history: stored in segments, indexed in SQLite, and thinned for charts."""

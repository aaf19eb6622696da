"""`init_from`: weights, and whole runs, that come from elsewhere."""

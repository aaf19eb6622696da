"""`init_from`: fetches the checkpoints of other runs and tools, and fits them to a new job."""

"""`init_from`: fetches the checkpoints of other runs and tools, and fits them to a new job.

`init.Init` is the way in. It writes only to the download cache, and runs no code from a file unless
`init_from.trust` is set.
"""

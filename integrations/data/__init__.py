"""Resumes a script's own loaders in mid-pass, with the batches and draws that torch would give.

`tracker` knows every loader and every iterator that is in use. `passes` goes through a `DataLoader`
once, with the `workers` of its own. Any other iterable is read again from a `tape`. This folder
knows nothing of models, optimizers or the daemon.
"""

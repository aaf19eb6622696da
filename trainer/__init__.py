"""The training loop that a config describes.

`build` turns the config into a `Job`, and `loop` trains it. The loop reaches the daemon through its
`Session` alone, so nothing here knows of messages, snapshot buffers or late copies.
"""

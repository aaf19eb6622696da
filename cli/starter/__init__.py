"""The project that `traind init` copies. It is the user's code, and traind never imports it."""

"""`traind.attach`: the user's own training loop, on the same `Session` as the config's.

A resume runs the script again from its first line, and *catches up*: the loops that had ended yield
nothing, the others start where they were, and at the saved boundary all state is loaded.

`run` is what the script sees. `loops` knows where the script is, `objects` what it has attached,
and `data` where its loaders stand. `engine` counts steps, and `saving` joins all of it to the
`Session`. `script` is what a rank runs, and `frameworks` has the adapters for other trainers. This
folder builds on `worker`, `state` and `core`.
"""

"""traind: a training daemon whose runs resume bit for bit.

The public surface is the command line, the config file, the REST API, `traind.probes` and
`traind.schedulers`. All other modules are private.
"""

__version__ = "0.1.0"

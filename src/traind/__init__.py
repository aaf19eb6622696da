"""traind: a training daemon whose runs resume bit for bit.

The public surface is the command line, the config file and the REST API. The modules below this
package are private.
"""

__version__ = "0.1.0"

"""Trains an unmodified `LightningModule` in the config's loop.

`adapter.Lightning` is all that the rest of the trainer sees. Lightning itself is never imported.
"""

from traind.trainer.features.lightning.adapter import Lightning, adapt_lightning

__all__ = ["Lightning", "adapt_lightning"]

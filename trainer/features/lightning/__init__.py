"""Trains an unmodified `LightningModule`. Lightning itself is never imported here."""

from traind.trainer.features.lightning.adapter import Lightning, adapt_lightning

__all__ = ["Lightning", "adapt_lightning"]

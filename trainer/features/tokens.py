"""Counts the tokens that a Hugging Face model's loss is a mean over."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from traind.trainer.data.loading import MicroBatch
from traind.worker.fetch import Number

_IGNORED_LABEL = -100
_BY_TOKEN = ("ForMaskedLM", "ForTokenClassification")


def token_counter(model: Any) -> Callable[[MicroBatch], Number] | None:
    """A function that counts a batch's targets, or `None` if the loss is a mean over samples."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    kinds = [kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")]
    if any(kind.__name__ == "GenerationMixin" for kind in kinds) and model.can_generate():
        return functools.partial(_count, is_causal=not model.config.is_encoder_decoder)
    if any(kind.__name__.endswith(_BY_TOKEN) for kind in kinds):
        return functools.partial(_count, is_causal=False)
    return None


def _count(batch: MicroBatch, is_causal: bool) -> Number:
    if not isinstance(batch.data, Mapping) or batch.data.get("labels") is None:
        return batch.size
    labels = batch.data["labels"]
    # Nothing comes before the first token, so a causal model does not predict it.
    predicted = batch.data.get("shift_labels", labels[..., 1:]) if is_causal else labels
    count: Number = (predicted != _IGNORED_LABEL).sum()
    return count

"""Randomness as a function of position, so that no generator's state has to be saved."""

import random

import numpy as np
import torch
import xxhash


def derive(seed: int, purpose: str, *position: int) -> int:
    """128 bits that depend on the arguments alone."""
    return xxhash.xxh3_128_intdigest(repr((seed, purpose, *position)).encode())


def seed_at(seed: int, purpose: str, *position: int) -> None:
    bits = derive(seed, purpose, *position)
    _seed(python=bits, numpy=bits >> 96, pytorch=bits % 2**63)


def seed_plainly(seed: int) -> None:
    """As a script would, so that `torch.manual_seed(seed); Net()` gives the same first weights."""
    _seed(seed, seed, seed)


def _seed(python: int, numpy: int, pytorch: int) -> None:
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(pytorch)  # `torch.manual_seed` takes 100 times as long
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(pytorch)


def epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    # NumPy promises never to change RandomState's stream, so an upgrade keeps the order.
    words = np.frombuffer(derive(seed, "order", epoch).to_bytes(16), dtype=">u4")
    return np.random.RandomState(words.tolist()).permutation(size)

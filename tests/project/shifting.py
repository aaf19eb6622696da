"""User code whose state changes its form, or whose order depends on the past, as it trains."""

import random

import torch
import toy
from torch import nn


class Memory(toy.Net):
    """Remembers one sample of each batch in a buffer, which so grows with every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("remembered", torch.zeros(0, 4))

    def forward(self, x):
        if self.training:
            self.remembered = torch.vstack([self.remembered, x[-1]])
        return super().forward(x + self.remembered.sum(0) / 10)


def without_first_layer(params, lr):
    return toy.Adam(list(params)[2:], lr=lr)


class AddsFirstLayer:
    """A hook that gives the optimizer a second group when the second epoch begins."""

    def before_epoch(self, context):
        if (context.mode, context.epoch) == ("train", 1):
            weights = list(context.model.first.parameters())
            context.optimizers["default"].add_param_group({"params": weights, "lr": 0.003})


class Reshuffled:
    """A sampler that shuffles the last epoch's order, and not a sorted one."""

    def __init__(self, dataset):
        self.indices = [*range(len(dataset))]

    def __iter__(self):
        random.shuffle(self.indices)
        yield from self.indices


class Fourier(toy.Net):
    """Has a complex weight."""

    def __init__(self):
        super().__init__()
        self.response = nn.Parameter(torch.ones(3, dtype=torch.complex64))

    def forward(self, x):
        return super().forward(torch.fft.irfft(self.response * torch.fft.rfft(x)))

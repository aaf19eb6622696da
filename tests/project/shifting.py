"""User code whose state changes its form, or whose order depends on the past, as it trains."""

import random
import threading

import torch
import toy
from torch import nn
from torch.nn.utils import prune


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


class Growing(Memory, Fourier):
    """Also gains a weight and widens another, when `Grows` says so."""

    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList()
        self.shifts = nn.Parameter(torch.zeros(1, 2))
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        logits = super().forward(x - self.centre) + self.shifts.sum(0)
        return logits * sum(self.gains, start=1)


class Grows:
    """A hook."""

    def before_epoch(self, context):
        model, optimizer = context.model, context.optimizers["default"]
        if (context.mode, context.epoch) == ("train", 1):
            model.gains.append(nn.Parameter(torch.full((2,), 0.1)))
            optimizer.add_param_group({"params": [model.gains[0]]})
            model.shifts.data = model.shifts.data.repeat(2, 1)
            del optimizer.state[model.shifts]


def without_second_layer(params, lr):
    params = list(params)
    return toy.Adam([weight for weight in params if weight.shape != (16, 16)], lr=lr)


class AddsSecondLayer:
    def before_epoch(self, context):
        if (context.mode, context.epoch) == ("train", 1):
            group = {"params": [context.model.second.weight], "lr": 0.003}
            context.optimizers["default"].add_param_group(group)


class Does:
    """A hook that, after the second step, makes a change which no resume could repeat."""

    def __init__(self, what):
        self.what = what

    def after_step(self, context):
        if context.step != 2:
            return
        if self.what == "add a layer":
            context.model.extra = nn.Linear(2, 2)
        elif self.what == "prune":
            prune.l1_unstructured(context.model.first, "weight", 0.5)
        else:
            context.optimizers["default"].add_param_group({"params": nn.Parameter(torch.ones(7))})


class Unloadable(toy.Net):
    def get_extra_state(self):
        return 1


def uncopyable():
    model = toy.Net()
    model.first, model.lock = nn.utils.weight_norm(model.first), threading.Lock()
    return model


class Trail:
    """A hook that keeps an average of one weight in its state. Under FSDP2 that is sharded."""

    def __init__(self):
        self.average = None

    @torch.no_grad()
    def after_step(self, context):
        weight = context.model.first.weight
        if context.mode == "train":
            self.average = weight.clone() if self.average is None else (self.average + weight) / 2
            weight.lerp_(self.average, 0.5)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]

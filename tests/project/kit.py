"""What the test scripts are made of. It knows nothing of traind."""

import ast
import itertools
import os
import random
import signal
import sys
from pathlib import Path

import faults
import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

DEVICE = os.environ.get("TOY_DEVICE", "cpu")
RANK = int(os.environ.get("RANK", "0"))
_life = {"steps": 0, "has_updated": False}


def options():
    """The script's `KEY=VALUE` arguments."""

    def literal(text):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return text

    return {key: literal(value) for key, value in (word.split("=") for word in sys.argv[2:])}


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def tick():
    """Call it first in each iteration. With TOY_LIVES, the last rank dies after so many steps."""
    if "hook" not in _life:
        _life["hook"] = register_optimizer_step_post_hook(lambda *_: _life.update(has_updated=True))
    _life["steps"] += _life["has_updated"]
    _life["has_updated"] = False
    lives = os.environ.get("TOY_LIVES")
    if lives and int(os.environ["WORLD_SIZE"]) == RANK + 1:
        lengths, deaths = lives.split(","), faults.folder() / "deaths"
        count = len(deaths.read_text()) if deaths.exists() else 0
        if _life["steps"] >= int(lengths[count % len(lengths)]):
            deaths.write_text("x" * (count + 1))
            os.kill(os.getpid(), signal.SIGKILL)


def noise():
    return torch.randn(4) * 0.1 + random.gauss(0, 0.1) + float(np.random.normal(0, 0.1))


def point(index):
    x = torch.arange(1.0, 5.0).mul(index).sin()
    return x + noise(), int(x.sum() > 0)


class Points(Dataset):
    def __init__(self, size=14, name="train"):
        self.size, self.name = size, name
        self.own = np.random.default_rng(size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        faults.append(f"read.{self.name}", index)
        x, y = point(index)
        return x + self.own.normal(0, 0.1), y


class Stream(IterableDataset):
    """Workers get shards of different lengths, and a buffer shuffles each."""

    def __init__(self):
        self.passes = 0

    def shard(self):
        info = get_worker_info()
        worker, count = (info.id, info.num_workers) if info else (0, 1)
        return range(100 * worker, 100 * worker + 13 // count + 3 * worker)

    def __iter__(self):
        self.passes += 1
        buffer = []
        for index in self.shard():
            buffer.append(index + self.passes)
            if len(buffer) > 2:
                yield point(buffer.pop(int(torch.randint(3, ()))))
        yield from map(point, buffer)


class PlacedStream(Stream):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < len(shard := self.shard()):
            self.next += 1
            faults.append("read.train", shard[self.next - 1])
            yield point(shard[self.next - 1])
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Reshuffled(Sampler):
    """Each epoch's order is a shuffle of the one before."""

    def __init__(self, size):
        self.order = list(range(size))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class LazyBatches(Sampler):
    """It draws from torch's global generator at every batch, between the training's own draws."""

    def __len__(self):
        return 4

    def __iter__(self):
        left = list(range(14))
        for _ in range(4):
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(3)]


class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.3))
        self.head = nn.Linear(9, outputs)
        self.to(DEVICE)

    def forward(self, x):
        if len(x) == 1:  # BatchNorm needs two
            return self(torch.cat([x, -x]))[:1]
        return self.head(self.body(x.to(DEVICE)))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1].to(DEVICE))


def train_on(batch, model, optimizer):
    tick()
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    optimizer.step()
    return loss


def validate(model, loader, most=None):
    faults.reach("validation")
    model.eval()
    with torch.no_grad():
        losses = [loss_of(model, batch) for batch in itertools.islice(loader, most)]
    model.train()
    return float(sum(losses) / len(losses))


def save(*things):
    """The result of a script: all its objects' state, and a last draw from each generator."""

    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items() if not callable(item)}
        return value.full_tensor() if hasattr(value, "full_tensor") else value

    states = [whole(each.state_dict()) if hasattr(each, "state_dict") else each for each in things]
    torch.save([*states, noise()], Path(f"result.{RANK}.pt"))

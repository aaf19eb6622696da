"""The user's code of every benchmark. traind and its peers train these very objects.

It notes the time around each pass and update, so that all are measured from the same places.
"""

import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, TOKENS = 50257, 32


class Gpt2(nn.Module):
    """GPT-2 small: 124 million weights in 148 tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 768), nn.Embedding(1024, 768)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(12)
        )
        self.norm = nn.LayerNorm(768)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.positions.weight[:TOKENS]
        mask = nn.Transformer.generate_square_subsequent_mask(TOKENS, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = functional.linear(self.norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits[0, :-1], tokens[0, 1:])


class Small(nn.Module):
    """A perceptron, beside `tensors` buffers of `megabytes` in all. The last `changing` of them
    change in every step."""

    def __init__(
        self,
        width: int = 64,
        rows: int = 1,
        tensors: int = 0,
        megabytes: int = 0,
        changing: int = 0,
    ) -> None:
        super().__init__()
        self.rows = rows
        layers = [nn.Linear(TOKENS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(width, 1))
        size = megabytes * 10**6 // 4 // max(1, tensors)
        self.ballast = Ballast([torch.rand(size) for _ in range(tensors)], changing)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        self.ballast.touch()
        inputs = (tokens / VOCABULARY).repeat(self.rows, 1)
        loss: torch.Tensor = (self.layers(inputs) - 1).square().mean()
        return loss


class Ballast(nn.Module):
    def __init__(self, tensors: list[torch.Tensor], changing: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(each, False) for each in tensors)
        self._changing = [each.data[:1] for each in self.weights][len(tensors) - changing :]

    def touch(self) -> None:
        if self._changing:
            torch._foreach_add_(self._changing, 1)


class Tokens(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, size: int = 100_000) -> None:
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(VOCABULARY, (size, TOKENS), generator=generator)

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.tokens[index]


class Probe:
    """The line to the benchmark. It lets so many steps go, and gets their marks back."""

    def __init__(self) -> None:
        self._lines: Any = None
        self._allowed = 0
        self._marks: list[tuple[str, float, float]] = []
        self.order: dict[str, Any] = {}
        self.on_order: Callable[[dict[str, Any]], object] = lambda _: None

    def mark(self, name: str) -> None:
        if os.environ.get("BENCH_SYNCHRONISE"):
            torch.cuda.current_stream().synchronize()
        self._marks.append((name, time.time(), time.thread_time()))

    def begin_step(self) -> None:
        if os.environ.get("RANK", "0") != "0":
            return
        while not self._allowed:
            self.mark("gate")
            if self._lines is None:
                link = socket.socket(socket.AF_UNIX)
                link.connect(os.environ["BENCH_SOCKET"])
                self._lines = link.makefile("rw")
            print(json.dumps(self._marks), file=self._lines, flush=True)
            self._marks = []
            self.order = json.loads(self._lines.readline())
            self._allowed = self.order["steps"]
            self.on_order(self.order)
        self._allowed -= 1
        self.mark("forward")


probe = Probe()


def step(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    probe.begin_step()
    loss: torch.Tensor = model(batch)
    return loss


class AdamW(torch.optim.AdamW):
    def __init__(self, params: Any) -> None:
        weights = [weight for weight in params if weight.requires_grad]
        super().__init__(weights, lr=1e-4, fused=True)
        for weight in weights[:2]:  # the first layer's gradients are the last to be made
            weight.register_post_accumulate_grad_hook(lambda _: probe.mark("backward done"))

    def step(self, closure: Any = None) -> Any:
        probe.mark("update")
        super().step(closure)
        probe.mark("updated")


class RestoreTimer:
    """A hook. traind calls the first method just before it loads the state, and the last after."""

    def before_run(self, _context: object) -> None:
        folder = Path(os.environ["BENCH_SOCKET"]).parent
        set_cache(folder / "run", warm=(folder / "warm").exists())
        probe.mark("restore")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, _state: object) -> None:
        probe.mark("restored")


def set_cache(folder: Path, warm: bool) -> None:
    """Have all files below `folder` in the page cache, or none."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while warm and file.read(1 << 22):
                pass
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

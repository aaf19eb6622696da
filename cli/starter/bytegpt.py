"""A small GPT that predicts the next byte of a text. It is plain PyTorch: replace it with yours."""

import sysconfig
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

BYTES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class ByteGPT(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError("width must be a multiple of the number of heads")
        self.embedding = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTES, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        x = self.embedding(text) + self.positions[: text.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits


def step(model: ByteGPT, batch: Tensor) -> dict[str, Tensor]:
    """For training and for validation. With run.yaml, traind logs all that it returns."""
    logits, targets = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    return {
        "loss": functional.cross_entropy(logits, targets),
        "accuracy": (logits.argmax(-1) == targets).float().mean(),
    }


class Text(Dataset[Tensor]):
    """Windows of text. The last tenth of each file is held out for validation."""

    def __init__(self, split: str, files: Sequence[str], context: int, samples: int) -> None:
        if split not in ("train", "val"):
            raise ValueError(f"split must be train or val, not {split!r}")
        parts = []
        for path in _text_files([files] if isinstance(files, str) else files):
            text = path.read_bytes()
            cut = len(text) * 9 // 10
            parts.append(text[:cut] if split == "train" else text[cut:])
        data = bytearray().join(parts)
        if len(data) <= context:
            raise ValueError(f"the files hold too little text: at least {10 * context + 10} bytes")
        self.data = torch.frombuffer(data, dtype=torch.uint8)
        self.window, self.samples, self.is_random = context + 1, samples, split == "train"

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Tensor:
        starts = len(self.data) - self.window + 1
        # traind takes care of the global generators, so a resumed run draws the same windows.
        start = int(torch.randint(starts, ())) if self.is_random else index * starts // self.samples
        return self.data[start : start + self.window].long()


def _text_files(names: Sequence[str]) -> list[Path]:
    if not names:
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files = []
    for path in (Path(name).expanduser() for name in names):
        files += sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return files

"""Reads a checkpoint that another tool spread over several files, as if it were one file."""

import json
import re
from pathlib import Path
from typing import Any

from traind.core.errors import UsageError
from traind.trainer.build.pretrained.sources import MODEL_FILES, fetch_beside
from traind.trainer.build.pretrained.unpickling import explaining, read_file

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json")
_MARKS = (".metadata", ".snapshot_metadata", *MODEL_FILES)
_SHARD = re.compile(r"-\d+-of-\d+\.")
_NO_WEIGHTS = re.compile(r"optimizer|scheduler|scaler|sampler|rng_state|training_args")
_SHOWN_FILES = 12


def read_checkpoint(name: str, path: Path, trust: bool, to_resume: bool) -> object:
    """`path` is what `name` was fetched to. Files that only a resume needs are read only for it."""
    if path.is_dir():
        return _read_folder(path, trust, to_resume)
    if path.suffix == ".json" and path.exists():
        return _read_shards(name, path, trust)
    return read_file(path, trust)


def _read_folder(folder: Path, trust: bool, to_resume: bool) -> object:
    # These two libraries are slow to import, and most runs need neither.
    if (folder / ".metadata").exists():
        from traind.trainer.build.pretrained.distributed import read_distributed

        return read_distributed(folder, trust, to_resume)
    if (folder / ".snapshot_metadata").exists():
        from traind.trainer.build.pretrained.snapshots import read_snapshot

        return read_snapshot(folder, trust)
    if first := next((folder / name for name in MODEL_FILES if (folder / name).exists()), None):
        models = [_read_part(file, trust) for file in _numbered(first)]
        content = {"model": models[0]} if len(models) == 1 else {"models": models}
        return content | (_read_training_state(folder, trust) if to_resume else {})
    return _read_part(_only_checkpoint(folder), trust, to_resume)


def _read_training_state(folder: Path, trust: bool) -> dict[str, object]:
    """What transformers' Trainer and accelerate's `save_state` keep beside the weights."""
    files = [*_numbered(folder / "optimizer.pt"), *_numbered(folder / "optimizer.bin")]
    state: dict[str, object] = {"optimizer_states": [_read_part(file, trust) for file in files]}
    if (file := folder / "scaler.pt").exists():
        state["scaler"] = _read_part(file, trust)
    if (file := folder / "trainer_state.json").exists():
        with explaining(f"{file.name} is damaged"):
            state["trainer_state"] = json.loads(file.read_text())
    return state


def _numbered(first: Path) -> list[Path]:
    """accelerate calls the files of further objects `model_1.safetensors`, and so on."""
    files, file = [], first
    while file.exists():
        files.append(file)
        file = first.with_stem(f"{first.stem}_{len(files)}")
    return files


def _only_checkpoint(folder: Path) -> Path:
    with explaining("it cannot be listed"):
        entries = sorted(folder.iterdir())
        found = [
            entry
            for entry in entries
            if any((entry / mark).exists() for mark in _MARKS)
            or (entry.name.endswith(_SUFFIXES) and not _SHARD.search(entry.name))
            if not _NO_WEIGHTS.match(entry.name)
        ]
    if len(found) == 1:
        return found[0]
    shown = found or entries
    names = ", ".join(entry.name for entry in shown[:_SHOWN_FILES])
    names += ", ..." if len(shown) > _SHOWN_FILES else ""
    if found:
        raise UsageError(f"it holds {len(found)} checkpoints: {names}. Name one in init_from.path")
    raise UsageError(
        "it is a folder, but no run directory with a checkpoint, and no whole checkpoint of "
        f"another tool: it holds {names or 'nothing'}"
    )


def _read_part(path: Path, trust: bool, to_resume: bool = False) -> object:
    try:
        return read_checkpoint(str(path), path, trust, to_resume)
    except UsageError as error:
        raise UsageError(f"{path.name}: {error}") from None


def _read_shards(name: str, index: Path, trust: bool) -> dict[str, Any]:
    with explaining("it is no index of shards"):
        places = json.loads(index.read_text())["weight_map"]
        shards = sorted(set(places.values()))
    weights: dict[str, Any] = {}
    for shard in shards:
        try:
            if not isinstance(shard, str) or not shard or Path(shard).name != shard:
                raise UsageError("it is not the name of a file beside the index")
            content = read_file(fetch_beside(name, shard), trust)
            with explaining("it lacks a tensor that the index lists"):
                weights |= {key: content[key] for key, place in places.items() if place == shard}
        except UsageError as error:
            raise UsageError(f"the shard {shard}: {error}") from None
    return weights

"""Gives a new run the weights, and perhaps the optimizer state and counters, of another."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from traind.core.buckets.process import open_store_apart
from traind.core.catalog import Catalog, read_manifest
from traind.core.config.loading import Config, without_secret
from traind.core.errors import TraindError, UsageError
from traind.core.journal import Journal
from traind.core.progress import Progress
from traind.core.rundir import RunDirectory
from traind.trainer.accepted_changes import rebuild_schedule
from traind.trainer.data.feeds import Data
from traind.trainer.fsdp.tensors import cut_like, identity
from traind.trainer.group import Group
from traind.trainer.job import Job
from traind.trainer.optimization import Optimization
from traind.trainer.pretrained.layouts import Foreign, recognise, unwrapped
from traind.trainer.pretrained.sources import fetch
from traind.trainer.pretrained.unpickling import read_file
from traind.trainer.snapshot.optimizers import HOST_SCALARS
from traind.trainer.snapshot.restore import SavedCheckpoint

_KEY = ("init_from", "path")
_SHOWN_NAMES = 8


class Init:
    def __init__(self, config: Config, group: Group, notes: list[str]) -> None:
        assert config.settings.init_from is not None
        self._config, self._wanted, self._notes = config, config.settings.init_from, notes
        self._is_quiet = group.rank > 0
        self._name = without_secret(config.templates.get(_KEY, self._wanted.path))
        with self._naming_the_file():
            path = fetch(self._wanted.path)
            is_run = path.is_dir()
            self._foreign = (
                _read_run(path, self._wanted.resume)
                if is_run
                else recognise(read_file(path, self._wanted.trust))
            )

    def progress(self, data: Data) -> Progress:
        foreign, per_epoch = self._foreign, data.train.steps_per_epoch or 0
        if not self._wanted.resume:
            return Progress()
        with self._naming_the_file():
            if foreign.epoch is None and foreign.step is None:
                raise UsageError("it has no counters to resume from; leave out init_from.resume")
        epoch = int(foreign.epoch or 0)
        step = epoch * per_epoch if foreign.step is None else int(foreign.step)
        return Progress(step=step, epoch=epoch, step_offset=step - epoch * per_epoch)

    def load_weights(self, model: nn.Module) -> None:
        foreign = self._foreign
        takes_ema = foreign.ema and self._wanted.prefer_ema and not self._wanted.resume
        with self._naming_the_file():
            count = self._load(model, foreign.ema if takes_ema and foreign.ema else foreign.weights)
        if not self._is_quiet:
            print(f"loaded {count} {'averaged ' if takes_ema else ''}tensors from {self._name}")

    def continue_run(self, job: Job) -> None:
        foreign = self._foreign
        if not self._wanted.resume:
            return
        for name, optimization in job.optimizations.items():
            if optimization.follows_metric:
                self._notes.append("init_from: the plateau scheduler starts with no history")
            else:
                rebuild_schedule(job, name)
            if self._wanted.optimizer and foreign.optimizer is None:
                self._notes.append(
                    f"init_from: {self._name} has no optimizer state, so it starts empty"
                )
            elif self._wanted.optimizer:
                with self._naming_the_file():
                    _load_optimizer(optimization, name, foreign.optimizer, len(job.optimizations))
        if foreign.scaler and job.scaler.is_enabled():
            job.scaler.load_state_dict(foreign.scaler)
        if job.ema and foreign.ema:
            with self._naming_the_file():
                self._load(job.ema.module, foreign.ema)
            job.ema.updates = int(foreign.ema_updates or 0)

    def _load(self, model: nn.Module, weights: Mapping[str, Any]) -> int:
        own = model.state_dict()
        given = unwrapped(weights, own)
        shapes = {name: (_shape(given[name]), _shape(own[name])) for name in given if name in own}
        fitting = {name: given[name] for name, (theirs, ours) in shapes.items() if theirs == ours}
        # safetensors files have only one name of a tied pair, and old files no BatchNorm counter.
        covered = {identity(own[name]) for name in fitting if _shape(own[name]) is not None}
        report = {
            "missing": [
                name
                for name, value in own.items()
                if name not in given
                and not name.endswith("num_batches_tracked")
                and not (_shape(value) is not None and identity(value) in covered)
            ],
            "unexpected": [name for name in given if name not in own],
            "mismatched": [f"{n} (file {a}, model {b})" for n, (a, b) in shapes.items() if a != b],
        }
        listed = "".join(
            f"\n  {len(names)} {kind}: {_some(names)}" for kind, names in report.items() if names
        )
        if not fitting:
            raise UsageError(f"none of its {len(given)} tensors fits the model:{listed}")
        if listed and self._wanted.strict:
            hint = f"To load the {len(fitting)} that fit, set init_from.strict to false"
            raise UsageError(f"it does not fit the model:{listed}\n{hint}")
        if listed:
            self._notes.append(f"init_from: {len(fitting)} loaded from {self._name}{listed}")
        merged = model.state_dict()
        for name in own.keys() - fitting.keys():
            del merged[name]
        merged.update({name: cut_like(value, own[name]) for name, value in fitting.items()})
        model.load_state_dict(merged, strict=False)
        return len(fitting)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except TraindError as error:
            raise self._config.source.error(_KEY, f"{self._name}: {error}") from None


def _read_run(path: Path, to_resume: bool) -> Foreign:
    """A run directory's newest checkpoint, or the checkpoint whose folder this is."""
    if (path / "manifest.json").exists():
        path = path.absolute()
        store, identifier = open_store_apart(str(path.parents[1])), path.name
    else:
        directory = RunDirectory(path)
        link = directory.store_link()
        store = open_store_apart(link.store if link else directory.default_store)
        if (newest := Catalog(store, Journal(store).is_void).newest) is None:
            raise UsageError("it is a folder, but no run directory with a checkpoint")
        identifier = newest.id
    saved = SavedCheckpoint(store, read_manifest(store, identifier))
    kinds = ("model", "ema", "optimizer", "scaler") if to_resume else ("model", "ema")
    wanted = {name for name in saved.components if name.partition(".")[0] in kinds}
    state = saved.load_components(wanted)
    optimizers = {n.partition(".")[2]: s for n, s in state.items() if n.startswith("optimizer.")}
    updates = state.get("ema.counter", {}).get("updates")
    epoch, step = saved.progress.epoch, saved.progress.step
    return Foreign(
        state["model"], state.get("ema"), updates, optimizers, state.get("scaler"), epoch, step
    )


def _load_optimizer(optimization: Optimization, name: str, saved: Any, optimizers: int) -> None:
    """Parameters are matched by their order, as torch does. The settings stay the config's."""
    hint = "; to leave it behind, set init_from.optimizer to false"
    if isinstance(saved, Mapping) and "param_groups" not in saved:
        saved = next(iter(saved.values())) if len(saved) == optimizers == 1 else saved.get(name)
    elif optimizers > 1:
        saved = None
    if not isinstance(saved, Mapping) or "param_groups" not in saved:
        raise UsageError(f"it has no state for the optimizer '{name}'{hint}")
    own = optimization.state_dict()
    names = [key for group in own["param_groups"] for key in group["params"]]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    parameters = dict(zip(names, optimization.parameters, strict=True))
    if len(keys) != len(names):  # many trainers hand the optimizer only what is trainable
        names = [key for key in names if parameters[key].requires_grad]
    if len(keys) != len(names):
        raise UsageError(
            f"its optimizer has {len(keys)} parameters, and ours has {len(parameters)}{hint}"
        )
    theirs = saved["param_groups"][0]
    if any(
        (key in theirs) != (key in own["param_groups"][0]) for key in ("betas", "nesterov", "alpha")
    ):
        raise UsageError(f"its optimizer is of another kind, with {', '.join(theirs)}{hint}")
    state = {
        own_name: saved["state"][key]
        for own_name, key in zip(names, keys, strict=True)
        if key in saved["state"]
    }
    for own_name, values in state.items():
        shape = tuple(parameters[own_name].shape)
        for key in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
            if _shape(values.get(key)) not in (None, shape):
                found = f"{key} of shape {_shape(values[key])} for {own_name}, which is {shape}"
                raise UsageError(f"its optimizer has {found}{hint}")
    state = {
        own_name: {key: _beside(parameters[own_name], key, value) for key, value in values.items()}
        for own_name, values in state.items()
    }
    optimization.load_state_dict({**own, "state": state})


def _beside(weight: torch.Tensor, key: str, value: Any) -> Any:
    """A value of the weight's optimizer state, on the weight's device and sharded as it is."""
    value = cut_like(value, weight)
    moves = isinstance(value, torch.Tensor) and key not in HOST_SCALARS
    return value.to(weight.device) if moves else value


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN_NAMES]) + (", ..." if len(names) > _SHOWN_NAMES else "")

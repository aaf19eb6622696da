"""Gives a new run the weights, and perhaps the optimizer state and counters, of another."""

import contextlib
import functools
from collections.abc import Iterator

from torch import nn

from traind.core.config.loading import Config, without_secret
from traind.core.errors import TraindError, UsageError
from traind.core.progress import Progress
from traind.state.restore import Saved
from traind.trainer.build.accepted_changes import rebuild_schedule
from traind.trainer.build.pretrained.folders import read_checkpoint
from traind.trainer.build.pretrained.layouts import Foreign, Weights, recognise
from traind.trainer.build.pretrained.optimizers import load_optimizer
from traind.trainer.build.pretrained.position import foreign_progress
from traind.trainer.build.pretrained.runs import open_run
from traind.trainer.build.pretrained.sources import fetch
from traind.trainer.build.pretrained.weights import choose_key, load_fitting, match, some, under_key
from traind.trainer.data.loading import Data
from traind.trainer.job import Job
from traind.worker.group import Group

_KEY = ("init_from", "path")


class Init:
    """The checkpoint that `init_from` names. Every rank calls these methods in their order.

    If `same_run` gives a checkpoint, the job is resumed from that and needs none of the others.
    """

    def __init__(self, config: Config, group: Group, notes: list[str]) -> None:
        assert config.settings.init_from is not None
        self._config, self._wanted, self._notes = config, config.settings.init_from, notes
        self._is_quiet = group.rank > 0
        self._name = without_secret(config.templates.get(_KEY, self._wanted.path))
        with self._reporting() as notes:
            self._path = fetch(self._wanted.path)
            self._run = run = open_run(self._path, config, group)
            if run and self._wanted.resume and run.lr_scale != 1:
                notes.append(f"its learning rate was scaled by {run.lr_scale:g}, and ours is not")

    def same_run(self) -> Saved | None:
        """The checkpoint, if it is one of ours that this very config is to continue wholly."""
        run, wanted = self._run, self._wanted
        takes_all = wanted.resume and wanted.optimizer and wanted.strict and wanted.key is None
        if not (run and takes_all and not run.changes and run.has_same_readers):
            return None
        self._say(f"continuing {self._name} from step {run.saved.progress.step}")
        return run.saved

    def progress(self, data: Data) -> Progress:
        with self._reporting() as notes:
            foreign = self._foreign  # a bad file is refused before the model is built
            if not self._wanted.resume:
                return Progress()
            if self._run:
                return self._run.progress(data.train, notes)
            train = self._config.settings.train
            return foreign_progress(foreign.counters, data.train, train, notes)

    def load_weights(self, model: nn.Module) -> None:
        wanted = self._wanted
        with self._reporting() as notes:
            foreign, key = self._foreign, wanted.key
            if key is None and foreign.ema and wanted.prefer_ema and not wanted.resume:
                count = self._load(model, foreign.ema)
                self._say(f"loaded {count} averaged tensors from {self._name}")
                return
            if key is None:
                key, others = choose_key(foreign, model.state_dict())
                others = [other for other in others if under_key(foreign, other) is not foreign.ema]
                if others and not self._run:
                    notes.append(f"the weights under {some(others)} fit too; see init_from.key")
            count = self._load(model, under_key(foreign, key))
        under = f", under {key}" if key and key != foreign.usual_key else ""
        self._say(f"loaded {count} tensors from {self._name}{under}")

    def continue_run(self, job: Job) -> None:
        if not self._wanted.resume:
            return
        for name, optimization in job.optimizations.items():
            if optimization.follows_metric:
                self._notes.append("init_from: the plateau scheduler starts with no history")
            else:
                rebuild_schedule(job, name)
        with self._reporting() as notes:
            foreign = self._foreign
            if self._wanted.optimizer and not foreign.optimizers:
                notes.append("it has no optimizer state, so ours starts empty")
            elif self._wanted.optimizer:
                for name in job.optimizations:
                    notes += load_optimizer(job, name, foreign)
            if job.scaler.is_enabled() and foreign.scaler:
                job.scaler.load_state_dict(foreign.scaler)
            elif job.scaler.is_enabled():
                notes.append("it has no gradient scaler, so ours starts at its first scale")
            if job.ema and foreign.ema:
                self._load(job.ema.module, foreign.ema)
                job.ema.updates = int(foreign.ema_updates or 0)
            elif job.ema:
                notes.append("no average was found in it, so ours starts from the weights")

    def restore_the_rest(self, job: Job) -> None:
        """Call it after the hooks' `before_run`, so that what they do there cannot undo it."""
        if self._run and self._wanted.resume:
            with self._reporting() as notes:
                self._run.restore_the_rest(job, notes)

    @functools.cached_property
    def _foreign(self) -> Foreign:
        wanted = self._wanted
        if self._run:
            return self._run.read(wanted.resume)
        return recognise(read_checkpoint(wanted.path, self._path, wanted.trust, wanted.resume))

    def _load(self, model: nn.Module, weights: Weights) -> int:
        found = match(weights, model.state_dict())
        count = len(found.fitting)
        if not count:
            raise UsageError(f"none of its {len(weights)} tensors fits the model:{found.misfits}")
        if found.misfits and self._wanted.strict:
            hint = f"To load the {count} that fit, set init_from.strict to false"
            raise UsageError(f"it does not fit the model:{found.misfits}\n{hint}")
        if found.misfits:
            self._notes.append(f"init_from: {count} loaded from {self._name}{found.misfits}")
        load_fitting(model, found.fitting)
        return count

    def _say(self, text: str) -> None:
        if not self._is_quiet:
            print(text)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[list[str]]:
        """Puts the checkpoint's name in front of errors, and of the warnings added to the list."""
        notes: list[str] = []
        try:
            yield notes
        except TraindError as error:
            raise self._config.source.error(_KEY, f"{self._name}: {error}") from None
        self._notes += [f"init_from: {self._name}: {note}" for note in notes]

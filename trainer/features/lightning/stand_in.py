"""What a module finds under `self.trainer`."""

import os
from typing import Any

from traind.core.config.loading import Config
from traind.core.progress import Progress
from traind.trainer.group import Group


class StandIn:
    """It answers as `lightning.Trainer` would, and refuses by name what it cannot answer."""

    def __init__(self, config: Config, group: Group, progress: Progress) -> None:
        train = config.settings.train
        # One rank alone may be a command in a shell that has these variables from elsewhere.
        from_agent = os.environ if group.size > 1 else {}
        vars(self).update(
            _config=config,
            _progress=progress,
            max_epochs=train.epochs or -1,
            max_steps=train.max_steps or -1,
            global_rank=group.rank,
            local_rank=int(from_agent.get("LOCAL_RANK", 0)),
            world_size=group.size,
            num_devices=int(from_agent.get("LOCAL_WORLD_SIZE", 1)),
            is_global_zero=group.rank == 0,
            sanity_checking=False,
            logger=None,
            loggers=[],
            used_total_steps=False,
        )

    @property
    def global_step(self) -> int:
        return int(self._progress.step)

    @property
    def current_epoch(self) -> int:
        return int(self._progress.epoch)

    @property
    def estimated_stepping_batches(self) -> int:
        vars(self)["used_total_steps"] = True
        return int(self._progress.total_steps or -1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._config.source.error(("model",), f"self.trainer.{name} is not supported")

    def __setattr__(self, name: str, value: Any) -> None:
        """Nothing here would act on it, as Lightning does on `should_stop`."""
        raise self._config.source.error(("model",), f"setting self.trainer.{name} is not supported")

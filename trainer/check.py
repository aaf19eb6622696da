"""Builds all that a config describes, to find its mistakes without training."""

from traind.core.config.loading import Config
from traind.trainer.group import Group
from traind.trainer.job import run_values
from traind.trainer.platform import set_up_process
from traind.trainer.resume import start_job


def check_job(config: Config) -> dict[str, int]:
    """Returns the values of `${total_steps}` and `${steps_per_epoch}`."""
    device = set_up_process(config, local_rank=0)
    job, _ = start_job(config, Group(), device, saved=None, accept_changes=False)
    job.registry.capture(rank=0, ranks=1)
    return run_values(job.data, job.progress)

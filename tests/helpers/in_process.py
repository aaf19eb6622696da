"""Jobs that are built and trained in the test's own process."""

import pytest
import torch
import yaml

from tests.harness import PLAIN, with_changes
from traind.core.config.loading import load_config
from traind.trainer.build.resume import start_job
from traind.trainer.loop import train
from traind.worker.group import Group


@pytest.fixture
def build(tmp_path):
    """Builds a job in this process. Its warnings are in `job.notes`."""

    def build(changes):
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(with_changes(PLAIN, changes)))
        config = load_config(tmp_path / "run.yaml")
        device = torch.device("cuda:0" if config.settings.train.device == "cuda" else "cpu")
        job, notes = start_job(config, Group(), device, None, False)
        job.notes = "\n".join(notes)
        return job

    return build


class Alone:
    """Stands in for the session, and keeps the metrics."""

    lr_scale, wants_evaluation, leaves_out_batch = 1.0, False, False

    def __init__(self, job):
        self.job, self.history = job, {}

    def report(self, metrics, samples=0):
        self.job.progress.metrics.update(metrics)
        for name, value in metrics.items():
            self.history.setdefault(name, []).append(value)

    def boundary(self, *_):
        pass

    leave = before_update = keep_alive = evaluated = schedule_checkpoint = boundary
    report_divergence = boundary


def run(job):
    train(job, session := Alone(job))
    return session.history

import pytest
import torch
import yaml

from tests.harness import PLAIN, with_changes
from traind.core.config.loading import load_config
from traind.trainer.build.resume import start_job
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

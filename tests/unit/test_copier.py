"""With the copying thread held back, only the fences keep a snapshot from the next step."""

import os
import threading

import pytest

from traind.core.files import memory_file
from traind.trainer.snapshot import copier
from traind.trainer.snapshot.buffer import Buffer
from traind.trainer.snapshot.staging import Stager
from traind.trainer.step import train_step


@pytest.fixture
def go(monkeypatch):
    """The copier's thread starts its work only once this is set."""
    event = threading.Event()

    class Late(threading.Thread):
        def run(self):
            event.wait()
            super().run()

    monkeypatch.setattr(copier, "threading", type("", (), {**vars(threading), "Thread": Late}))
    yield event
    event.set()


@pytest.mark.parametrize(
    ("changes", "is_whole"),
    [
        ({}, True),
        ({"hooks": [{"_target_": "extras.Meddler", "from_step": 1}]}, True),
        ({"checkpoint.overlap": "weights", "model.restless": False}, True),
        ({"checkpoint.overlap": "weights"}, False),  # which is why it is not the default
    ],
)
def test_a_snapshot_has_the_state_of_its_boundary(build, go, changes, is_whole):
    job = build(
        {"model._target_": "extras.Restless", "model.size": 512, "ema.decay": 0.9, **changes}
    )

    def step():
        job.hooks.call("before_step", job.task.model)
        train_step(job, job.data.train.next_batch(job.progress), 1.0)

    step()
    expected = {name: t.clone() for name, t in job.registry.capture(0, 1).tensors.items()}
    descriptor = memory_file("test")
    Stager(job, [descriptor]).stage(0, lambda _: None)
    step()
    go.set()
    job.copier.finish()

    buffer = Buffer(descriptor)
    index = buffer.read_index()
    staged = {name: buffer.tensor(place) for name, place in index.tensors.items()}
    assert all(staged[name].equal(tensor) for name, tensor in expected.items()) == is_whole
    assert index.progress["step"] == 1
    os.close(descriptor)

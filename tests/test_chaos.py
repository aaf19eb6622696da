"""A short version of `make chaos`."""

import pytest

from tests.chaos import JOB, PHASES, Chaos, by_phase
from tests.harness import slow


@pytest.mark.parametrize("ranks", [slow(1), 2])
def test_a_fault_in_every_phase_changes_nothing(tmp_path, monkeypatch, ranks):
    monkeypatch.setitem(JOB, "eval.every_epochs", 5)  # each evaluation forks its loader workers
    chaos = Chaos(tmp_path, ranks, seed=0)
    chaos.run(len(PHASES))
    assert by_phase(chaos.landed) == dict.fromkeys(PHASES, 1)

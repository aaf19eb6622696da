"""The comparison that most tests end with notices what the weights and the history hide."""

import pytest

from tests.harness import assert_same_run, assert_same_weights

SHORT = {"train.max_steps": 2, "data.val": None, "ema": {"decay": 0.9, "warmup_steps": 0}}


@pytest.mark.parametrize(
    ("both", "one", "where"),
    [
        ({}, {"ema.decay": 0.5}, "/ema/"),
        ({"optimizer.lr": 0}, {"optimizer.betas": [0.5, 0.5]}, "/optimizer.default/"),
    ],
    ids=["ema", "optimizer"],
)
def test_runs_differ_if_only_their_hidden_state_does(uninterrupted, both, one, where):
    first, second = uninterrupted(SHORT | both), uninterrupted(SHORT | both | one)
    assert_same_weights(first.weights(), second.weights())
    assert first.histories() == second.histories()
    with pytest.raises(AssertionError, match=where):
        assert_same_run(first, second)

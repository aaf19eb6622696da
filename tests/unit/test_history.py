import asyncio
import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from traind.api.views import MetricHistory
from traind.core.store import FolderStore
from traind.daemon.history import History, downsample
from traind.daemon.segments import Series


def read(history, name="loss", since=-1):
    series = asyncio.run(history.series(name, since))
    return list(zip(series.steps, series.values, strict=True))


actions = st.sampled_from(["step", "step", "same", "seal", "flush", "reopen"]) | st.integers(0, 4)


@given(st.lists(actions, max_size=20), st.integers(-1, 5))
def test_history_equals_a_plain_dictionary(actions, since):
    with tempfile.TemporaryDirectory() as folder:
        store, cache = FolderStore(Path(folder, "store")), Path(folder, "cache")
        history, expected, step = History(store, "run", cache), {}, 0
        history.rewind(0)
        for value, action in enumerate(actions):
            if action in ("step", "same"):
                step += action == "step"
                history.add(step, {"loss": value})
                expected[step] = value
            elif isinstance(action, int):
                step = max(0, step - action)
                history.rewind(step)
                expected = {at: value for at, value in expected.items() if at <= step}
            else:
                history.seal()
                if action != "seal":
                    history.flush()
                if action == "reopen":
                    history = History(store, "run", cache)
                    history.rewind(step)
            assert read(history, since=since) == [p for p in expected.items() if p[0] > since]


@pytest.mark.parametrize("harm", ["delete", "truncate", "garbage", "middle", "folder", "other run"])
def test_the_cache_is_rebuilt_from_the_store(tmp_path, harm):
    store, cache = FolderStore(tmp_path / "store"), tmp_path / "cache"
    history = History(store, "run", cache)
    for step in range(1, 2001):
        history.add(step, {"loss": step / 7})
    history.seal()
    history.flush()
    expected, data = read(history), cache.read_bytes()
    cache.unlink()
    if harm == "folder":
        cache.mkdir()
    elif harm == "other run":
        other = History(FolderStore(tmp_path / "other"), "other", cache)
        other.add(1, {"loss": 0})
        other.seal()
        other.flush()
        assert read(other) == [(1, 0)]
    elif harm != "delete":
        middle = data[:20_000] + bytes(8192) + data[28_192:]
        cache.write_bytes({"truncate": data[:9000], "garbage": b"x" * 999, "middle": middle}[harm])
    assert read(History(store, "run", cache)) == expected


def test_values_that_are_not_finite_come_back_as_valid_json(tmp_path):
    history = History(FolderStore(tmp_path), "run", None)
    for step, value in enumerate([math.nan, math.inf, -math.inf, 0.1]):
        history.add(step, {"loss": value})
    history.seal()
    history.flush()
    answer = MetricHistory(name="loss", **vars(asyncio.run(history.series("loss"))))
    assert '"values":["NaN","Infinity","-Infinity",0.1]' in answer.model_dump_json()


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.integers(1, 12))
def test_thinning_keeps_real_points_the_last_and_the_extremes(values, limit):
    thinned = downsample(Series(list(range(len(values))), values), limit)
    assert len(thinned.steps) <= limit
    assert thinned.steps == sorted(set(thinned.steps))
    assert thinned.steps[-1] == len(values) - 1
    assert thinned.values == [values[step] for step in thinned.steps]
    if limit >= 3:
        assert (min(thinned.values), max(thinned.values)) == (min(values), max(values))

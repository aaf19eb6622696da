import asyncio
import contextlib
import json
import math
import random
import sqlite3
import struct
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traind.api.history_json import history_json
from traind.api.views import MetricHistory
from traind.core.store import FolderStore
from traind.daemon.history import levels
from traind.daemon.history.history import MOST_THINNED_POINTS, History
from traind.worker.metric_names import MetricNames

NOT_FINITE = (math.nan, math.inf, -math.inf)


def read(history, name="loss", since=-1, limit=None):
    series = asyncio.run(history.series(name, since, limit))
    return list(zip(series.steps, series.values, strict=True))


def fill(history, steps, value=lambda step: step / 7, flush=True):
    for step in steps:
        history.add(step, {"loss": value(step)})
    if flush:
        history.seal()
        history.flush()
    return [(step, value(step)) for step in steps]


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
                    history.close()
                    history = History(store, "run", cache)
                    history.rewind(step)
            assert read(history, since=since) == [p for p in expected.items() if p[0] > since]
        history.close()


@pytest.mark.parametrize(
    "harm", ["delete", "truncate", "garbage", "middle", "bit", "folder", "other run", "layout"]
)
def test_the_cache_is_rebuilt_from_the_store(tmp_path, harm):
    store, cache = FolderStore(tmp_path / "store"), tmp_path / "cache"
    history = History(store, "run", cache)
    expected = fill(history, range(1, 4001))
    assert read(history) == expected
    history.close()
    data = cache.read_bytes()
    cache.unlink()
    if harm == "folder":
        cache.mkdir()
    elif harm == "other run":
        other = History(FolderStore(tmp_path / "other"), "other", cache)
        other.add(1, {"loss": 0})
        other.seal()
        other.flush()
        assert read(other) == [(1, 0)]
        other.close()
    elif harm == "layout":
        with contextlib.closing(sqlite3.connect(cache)) as database:
            database.execute("CREATE TABLE points (name, step, value)")
    elif harm == "bit":
        value = struct.pack("<d", 1000 / 7)
        assert value in data
        cache.write_bytes(data.replace(value, bytes([value[0] ^ 1]) + value[1:]))
    elif harm != "delete":
        middle = data[:40_000] + bytes(8192) + data[48_192:]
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


def assert_thinned(thinned, whole, limit):
    """Real points in order, with every value that stands out from its surroundings."""
    shown, steps = {step: repr(value) for step, value in thinned}, [step for step, _ in thinned]
    assert shown.items() <= {step: repr(value) for step, value in whole}.items()
    assert steps == sorted(shown)
    assert min(len(whole), 1) <= len(steps) <= limit
    if len(whole) <= limit:
        assert len(steps) == len(whole)
        return
    assert steps[-1] == whole[-1][0]
    values = [value for _, value in whole]
    finite = [value for value in values if math.isfinite(value)]
    if finite and limit >= (3 if len(finite) == len(values) else 6):
        assert {min(finite), max(finite)} <= {value for _, value in thinned}
    if limit < 7:
        return
    assert steps[0] == whole[0][0]
    stretches = (limit - 2) // (2 if len(finite) == len(values) else 5)
    reach = 2 * math.ceil(len(whole) / stretches)
    for start in range(0, len(whole), reach):
        around = whole[max(0, start - reach) : start + 2 * reach]
        seen = [value for step, value in around if step in shown]
        seen_finite = [value for value in seen if math.isfinite(value)]
        low, high = min(seen_finite, default=math.inf), max(seen_finite, default=-math.inf)
        kinds = set(map(repr, seen))
        for value in values[start : start + reach]:
            assert low <= value <= high if math.isfinite(value) else repr(value) in kinds


@given(st.lists(st.floats(), min_size=1, max_size=80), st.integers(1, 12), st.booleans())
def test_thinning_short_histories_of_any_floats(values, limit, is_sealed):
    with tempfile.TemporaryDirectory() as folder:
        history = History(FolderStore(Path(folder)), "run", None)
        whole = fill(history, range(len(values)), values.__getitem__, flush=False)
        if is_sealed:
            history.seal()
        assert_thinned(read(history, limit=limit), whole, limit)
        history.close()


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.001, 0.6]))
def test_thinning_long_histories_across_rewinds_and_restarts(seed, share_not_finite):
    draw = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        store, cache = FolderStore(Path(folder, "store")), Path(folder, "cache")
        history, whole, step = History(store, "run", cache), [], 0
        for _ in range(6):
            stride = draw.choice([1, 1, 9])
            for _ in range(draw.choice([1, 16, 500, 1024, draw.randrange(6000)])):
                step += stride
                is_odd = draw.random() < share_not_finite
                value = draw.choice(NOT_FINITE) if is_odd else draw.gauss(0, 1) ** 5
                history.add(step, {"loss": value, "other": 1e99})
                whole.append((step, value))
            for action in draw.choices(["rewind", "seal", "flush", "reopen"], k=2):
                if action == "rewind":
                    step = max(0, step - draw.choice([1, 20, draw.randrange(step + 1)]))
                    history.rewind(step)
                    whole = [point for point in whole if point[0] <= step]
                    continue
                history.seal()
                if action != "seal":
                    history.flush()
                if action == "reopen":
                    history.close()
                    history = History(store, "run", cache)
                    history.rewind(step)
            for since in (-1, draw.randrange(step + 1)):
                limit, later = draw.choice([3, 7, 20, 101, 600]), [p for p in whole if p[0] > since]
                assert_thinned(read(history, since=since, limit=limit), later, limit)
        assert repr(read(history)) == repr(whole)
        history.close()


@pytest.mark.parametrize("flush", [True, False], ids=["stored", "while the store is down"])
def test_a_chart_looks_at_few_points(tmp_path, monkeypatch, flush):
    history = History(FolderStore(tmp_path), "run", None)
    whole = fill(history, range(1, 200_101), math.sin, flush)
    looked_at, thin = [], levels.thin

    def counting(points, *rest):
        looked_at.append(len(points))
        return thin(points, *rest)

    monkeypatch.setattr(levels, "thin", counting)
    for since in (-1, 77_777, 195_000):
        assert_thinned(read(history, since=since, limit=200), whole[max(since, 0) :], 200)
    assert max(looked_at) < 12 * 200
    assert MOST_THINNED_POINTS // 2 < len(read(history, limit=200_000)) <= MOST_THINNED_POINTS


async def streamed(history, name="loss", limit=None):
    selection = await history.select(name, -1, limit)
    return [part async for part in history_json(history, selection)]


@pytest.mark.parametrize(("count", "limit"), [(0, None), (1, None), (25_000, None), (25_000, 50)])
def test_the_streamed_answer_is_the_documented_json(tmp_path, count, limit):
    history, name = History(FolderStore(tmp_path), "run", None), 'caf\xe9 "loss"'
    for step in range(count):
        history.add(step, {name: (*NOT_FINITE, 1e-300, step / 7)[step % 5]})
    parts = asyncio.run(streamed(history, name, limit))
    answer = MetricHistory(name=name, **vars(asyncio.run(history.series(name, -1, limit))))
    assert b"".join(parts).decode() == answer.model_dump_json()
    assert len(answer.steps) == count or 0 < len(answer.steps) <= limit
    assert max(map(len, parts)) < 150_000


@pytest.mark.parametrize("parts_read", [1, 3])
def test_a_slow_client_gets_the_history_of_the_moment_it_asked(tmp_path, parts_read):
    history = History(FolderStore(tmp_path), "run", None)
    whole = fill(history, range(1, 20_251))

    async def read_slowly():
        stream = history_json(history, await history.select("loss"))
        parts = [await anext(stream) for _ in range(parts_read)]
        for back_to in (20_100, 9002, 15_000, 0):
            history.rewind(back_to)
            fill(history, range(back_to + 2, 21_000, 2), lambda step: -1.0)
            assert (await history.series("loss", 20_990)).values == [-1.0] * 4
        return json.loads(b"".join(parts + [part async for part in stream]))

    answer = asyncio.run(read_slowly())
    assert list(zip(answer["steps"], answer["values"], strict=True)) == whole


def test_many_queries_need_one_thread_and_not_the_default_pool(tmp_path):
    history = History(FolderStore(tmp_path), "run", None)
    fill(history, range(1, 1001))

    async def ask():
        closed = ThreadPoolExecutor(1)
        closed.shutdown()
        asyncio.get_running_loop().set_default_executor(closed)
        before = set(threading.enumerate())
        answers = await asyncio.gather(*(streamed(history, limit=n) for n in [None, 9] * 100))
        assert len(set(threading.enumerate()) - before) == 1
        return {b"".join(parts) for parts in answers}

    assert len(asyncio.run(ask())) == 2


class WatchedStore(FolderStore):
    def __init__(self, root):
        super().__init__(root)
        self.read = []
        self.was_read = threading.Event()

    def get(self, key):
        self.read.append(key)
        self.was_read.set()
        return super().get(key)


def test_a_restart_reads_one_segment_and_a_new_machine_starts_reading_unasked(tmp_path):
    history = History(FolderStore(tmp_path / "store"), "run", tmp_path / "cache")
    whole = fill(history, range(1, 35_000), flush=False)
    history.add(35_000, {"other": -math.nan})
    history.seal()
    assert read(history) == whole
    history.flush()
    history.close()

    store = WatchedStore(tmp_path / "store")
    assert read(History(store, "run", tmp_path / "cache")) == whole
    assert store.read == ["history/0000000004.json"]

    store = WatchedStore(tmp_path / "store")
    history = History(store, "run", tmp_path / "new cache")
    history.flush()
    assert store.was_read.wait(60)
    assert read(history) == whole
    assert len(store.read) == 4


@pytest.mark.parametrize("goes_on_elsewhere", [False, True])
def test_points_that_never_reached_the_store_leave_the_cache(tmp_path, goes_on_elsewhere):
    store, cache = FolderStore(tmp_path / "store"), tmp_path / "cache"
    killed = History(store, "run", cache)
    stored = fill(killed, range(1, 50))
    killed.rewind(10)
    fill(killed, range(11, 99), lambda step: -1.0, flush=False)
    killed.seal()
    assert len(read(killed)) == 98
    killed.close()
    if goes_on_elsewhere:
        other = History(store, "run", None)
        other.rewind(49)
        stored += fill(other, range(50, 60))
    assert read(History(store, "run", cache)) == stored


def test_names_beyond_the_limits_are_dropped_with_one_warning_each():
    told = []
    names = MetricNames((f"old/{number}" for number in range(998)), told.append)
    for step in range(3):
        offered = {"x" * 201: 1.0, "y" * 200: 2.0, f"cost/{step}": 3.0, "old/5": 4.0}
        fitting = {"cost/0": 3.0} if step == 0 else {}
        assert names.admit(offered) == {"y" * 200: 2.0, "old/5": 4.0} | fitting
    too_long, too_many = told
    assert "at most 200 characters" in too_long
    assert "'cost/1' is dropped" in too_many
    assert "at most 1000 metric names" in too_many


def test_a_flood_of_names_leaves_room_for_our_own_and_each_family_is_warned_of():
    told, flood = [], {f"train/layer{number}": 1.0 for number in range(1200)}
    names = MetricNames([], told.append, needed={"val/score"})
    own = dict.fromkeys(["lr/default", "train/loss", "epoch/loss", "val/score"], 2.0)
    assert names.admit(flood | own).keys() == {*list(flood)[:1000], *own}
    assert names.admit({"val/accuracy": 1.0, "val/loss": 3.0}) == {"val/loss": 3.0}
    assert told[0].startswith("200 metrics ('train/layer1000', 'train/layer1001', ")
    assert told[1].startswith("the metric 'val/accuracy' is dropped")

"""Two daemons on one store. The older one sleeps at the worst moments."""

import asyncio
import shutil

import pytest

from traind.core.catalog import checkpoint_id
from traind.core.errors import TraindError, UsageError
from traind.core.journal import FencedError, OvertakenError
from traind.core.manifest import Manifest, Origin
from traind.core.progress import Progress
from traind.core.rundir import RunDirectory
from traind.core.store import FolderStore
from traind.daemon.records.checkpoints import go_back
from traind.daemon.records.opening import open_records as open_for_leader
from traind.daemon.records.records import Records


@pytest.fixture
def open_records(tmp_path):
    return lambda: Records(RunDirectory(tmp_path / "run"), FolderStore(tmp_path / "store"), None)


def flush(records):
    asyncio.run(records.flush())
    return records


def commit(records, serial, **metrics):
    """What a daemon does after it has checked the fence."""
    manifest = Manifest(
        id=checkpoint_id(records.generation, serial),
        run_id=records.run_id,
        generation=records.generation,
        parent=None,
        created="",
        reason="steps",
        progress=Progress(step=serial, metrics=metrics),
        journal_length=records.journal.length,
        origin=Origin(config={}, facts={}, platform={}),
        **{name: {} for name in ("goodput", "state", "rank_state", "tensors", "files")},
    )
    return records.catalog.commit(manifest).id


def ids(records):
    return [checkpoint.id for checkpoint in records.catalog.checkpoints]


def test_a_commit_that_arrives_after_a_takeover_is_void(open_records):
    old = flush(open_records())
    counted = commit(old, 1)
    flush(open_records())
    commit(old, 2)
    assert ids(open_records()) == [counted]
    with pytest.raises(FencedError):
        old.sweep()


def test_a_commit_before_the_takeover_is_not_lost(open_records):
    old = flush(open_records())
    commit(old, 1)
    new = open_records()
    later = commit(old, 2)
    old.catalog.forget(ids(old)[:1])
    old.sweep()
    with pytest.raises(OvertakenError):
        flush(new)
    assert ids(flush(open_records())) == ids(open_records()) == [later]


def test_a_sweep_that_slept_spares_what_the_new_daemon_wrote(open_records):
    old = flush(open_records())
    newer = commit(flush(open_records()), 1)
    old.catalog.sweep(old.generation)
    assert ids(open_records()) == [newer]


def test_history_that_arrives_late_replaces_nothing(open_records):
    old = flush(open_records())
    new = flush(open_records())
    for records, value in ((new, 1.0), (old, 2.0)):
        records.add_metrics(1, {"loss": value})
        records.history.seal()
    flush(new)
    with pytest.raises(FencedError):
        old.history.flush(old.journal.check_fence)
    assert asyncio.run(open_records().history.series("loss")).values == [1.0]


def test_a_rollback_also_gives_up_what_was_pruned_and_not_yet_deleted(open_records):
    records = flush(open_records())
    target, pruned, _ = (commit(records, serial) for serial in (1, 2, 3))
    records.catalog.forget([pruned])
    asyncio.run(go_back(records, records.catalog.checkpoints[0]))
    flush(records)
    assert ids(open_records()) == [target]


def test_a_run_directory_refuses_another_runs_store_and_one_that_went_its_own_way(tmp_path):
    directory, (first, second, third) = RunDirectory(tmp_path), (tmp_path / n for n in "abc")
    flush(open_for_leader(directory, str(first)))
    flush(open_for_leader(RunDirectory(tmp_path / "other"), str(second)))
    with pytest.raises(UsageError, match="holds another run"):
        open_for_leader(directory, str(second))

    shutil.copytree(first, third)
    flush(open_for_leader(RunDirectory(tmp_path / "twin"), str(third)))
    flush(open_for_leader(directory, str(first)))
    with pytest.raises(UsageError, match="gone on separately"):
        open_for_leader(directory, str(third))


def test_the_copy_that_a_move_left_behind_is_not_taken_for_the_run(tmp_path):
    directory, first, second = RunDirectory(tmp_path), tmp_path / "a", tmp_path / "b"
    for store in (first, second):
        flush(open_for_leader(directory, str(store)))
    moved = second.rename(tmp_path / "moved by hand")
    with pytest.raises(TraindError, match="has an older copy"):
        open_for_leader(directory, str(first))
    assert open_for_leader(directory, str(moved)).generation == 3


def test_a_store_that_was_put_back_from_a_backup_is_named(tmp_path, caplog):
    directory, store = RunDirectory(tmp_path), tmp_path / "a"
    flush(open_for_leader(directory, str(store)))
    backup = shutil.copytree(store, tmp_path / "backup")
    flush(open_for_leader(directory, str(store)))
    assert "older copy" not in caplog.text
    shutil.rmtree(store)
    open_for_leader(directory, str(backup.rename(store)))
    assert "older copy" in caplog.text


def test_a_copy_from_the_middle_of_a_run_gets_the_later_checkpoints(tmp_path):
    directory, first, copy = RunDirectory(tmp_path), tmp_path / "a", tmp_path / "b"
    records = flush(open_for_leader(directory, str(first)))
    shutil.copytree(first, copy)
    later = commit(records, 1)
    assert ids(open_for_leader(directory, str(copy))) == [later]


def test_a_link_that_cannot_be_read_starts_no_new_run(tmp_path):
    directory = RunDirectory(tmp_path)
    flush(open_for_leader(directory, str(tmp_path / "elsewhere")))
    directory.link_file.write_text("{")
    with pytest.raises(TraindError, match=r"run\.json cannot be read"):
        open_for_leader(directory, directory.default_store)
    assert not open_for_leader(directory, str(tmp_path / "elsewhere")).is_empty


def test_a_store_lists_a_name_that_only_looks_unfinished(tmp_path):
    store = FolderStore(tmp_path)
    store.put("a/weights.partial", b"1")
    store.discard_partial("a")
    assert store.list("a") == {"a/weights.partial": 1}

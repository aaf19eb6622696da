"""What the journal, the store and the run directory decide about work that could be lost."""

import asyncio
import shutil

import pytest

from tests.daemon.test_fencing import commit, flush, ids
from traind.cli import text
from traind.core import retention
from traind.core.errors import TraindError, UsageError
from traind.core.journal import AutoRollback, Pin, Rescale, StoreLostError
from traind.core.progress import Progress
from traind.core.rundir import Address, RunDirectory
from traind.core.steering import DataSkip
from traind.core.store import FolderStore
from traind.daemon.lead.accounting import Goodput
from traind.daemon.records.checkpoints import (
    command_without_daemon,
    find_checkpoint,
    go_back,
    restore_curves,
)
from traind.daemon.records.records import Records


@pytest.fixture
def open_records(tmp_path):
    return lambda: Records(RunDirectory(tmp_path / "run"), FolderStore(tmp_path / "store"), None)


def train(records, steps, loss):
    for step in steps:
        records.add_metrics(step, {"loss": loss})
    return commit(flush(records), steps[-1], loss=loss)


def divert(records, step, set_aside):
    detour = DataSkip(step, 0, 99)
    records.record(
        AutoRollback(failed_step=9, detour=detour, set_aside=set_aside, line=records.line)
    )
    asyncio.run(records.rearrange())
    records.rewind(step)
    return flush(records)


def losses_in(records):
    return asyncio.run(records.history.series("loss", -1, None)).values


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_return_to_what_was_set_aside_restores_its_line_its_scale_and_its_curves(
    open_records, is_killed
):
    records = flush(open_records())
    base, ahead = train(records, [1, 2], 1.0), train(records, [3, 4], 1.0)
    records = divert(records, 2, [ahead])
    assert ids(open_records()) == [base]
    records = flush(open_records())
    records.record(Rescale(step=2, scale=0.5))
    replayed = train(records, [3], 2.0)

    asyncio.run(go_back(records, find_checkpoint(records, ahead)))
    if is_killed:  # the decision is durable, and the curves are not
        records.journal.flush()
        asyncio.run(restore_curves(records := open_records()))
    flush(records)
    records = open_records()
    assert (ids(records), records.catalog.set_aside) == ([base, ahead], [])
    assert records.journal.is_void(replayed)
    assert (records.journal.steering.skips, records.journal.steering.scale_at(4)) == ((), 1)
    assert losses_in(records) == [1.0] * 4


def test_the_daemons_own_return_deletes_nothing(open_records):
    records = flush(open_records())
    base, ahead = train(records, [1, 2], 1.0), train(records, [3, 4], 1.0)
    divert(records, 2, [ahead])
    records = flush(open_records())
    replayed = train(records, [3], 2.0)
    asyncio.run(go_back(records, find_checkpoint(records, ahead), undoes_detours=True))
    flush(records).sweep()
    records = open_records()
    assert ids(records) == [base, ahead]
    assert [each.id for each in records.catalog.set_aside] == [replayed]
    assert records.journal.auto_rollbacks == []


def test_of_two_at_one_step_the_furthest_has_skipped_less():
    checkpoints = [Progress(step=7), Progress(step=7, skipped_batches=3), Progress(step=5)]
    assert retention.furthest_first(checkpoints) == [0, 1, 2]


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_lost_entry_is_refused_until_it_is_accepted(open_records, tmp_path, number, is_damaged):
    records = open_records()
    for scale in (2, 3):
        records.record(Rescale(step=0, scale=scale))
    commit(flush(records), 1)
    entry = tmp_path / f"store/journal/{number:010d}.json"
    entry.write_text("{") if is_damaged else entry.unlink()
    records = open_records()
    with pytest.raises(TraindError, match=f"has a gap: {entry}"):
        records.refuse_losses()
    records.refuse_losses(accept=True)
    flush(records)
    open_records().refuse_losses()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_store_that_has_vanished_is_not_made_again(open_records, tmp_path, is_replaced):
    records = flush(open_records())
    (tmp_path / "store").rename(tmp_path / "moved")
    if is_replaced:
        flush(open_records())
    before = sorted(tmp_path.rglob("*"))
    records.record(Pin(checkpoint="any", pinned=True))
    with pytest.raises(StoreLostError, match="has vanished"):
        flush(records)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_address_moves_with_its_directory_and_is_not_copied(tmp_path):
    address = Address("http://127.0.0.1:1", 1, "run", "daemon")
    (tmp_path / "run").mkdir()
    RunDirectory(tmp_path / "run").publish(address, leads=True)
    copy = RunDirectory(shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert (copy.addresses(), copy.node_elsewhere()) == ([], None)
    (tmp_path / "link").symlink_to("run")
    assert address in RunDirectory(tmp_path / "link").addresses()
    assert address in RunDirectory((tmp_path / "run").rename(tmp_path / "moved")).addresses()


@pytest.mark.parametrize("store", ["elsewhere", "run/store"])
def test_a_copy_does_not_change_a_store_that_it_shares(tmp_path, store):
    for name in ("run", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "run/store").symlink_to(tmp_path / "elsewhere")
    records = Records(RunDirectory(tmp_path / "run"), FolderStore(tmp_path / store), None)
    checkpoint = commit(flush(records), 1)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    with pytest.raises(UsageError, match="is a copy of"):
        command_without_daemon(copy, "rollback", checkpoint)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert command_without_daemon(moved, "pin", checkpoint).state == "done"


def test_settled_time_never_falls_when_a_step_is_lost():
    now = [0]
    goodput = Goodput({}, clock=lambda: now[0])
    goodput.switch("useful")
    now[0] = 5
    assert goodput.settled()["useful"] == 0
    goodput.break_down()
    assert (goodput.settled()["useful"], goodput.settled()["recovering"]) == (0, 5)


def test_users_text_makes_no_formula_and_no_line_of_its_own():
    cells = ["=1", " @x", "\r=1", "a\r=1", "a;=1", 'a"b', "loss"]
    expected = ["'=1", "' @x", '"\'\r=1"', '"a\r=1"', '"a;=1"', '"a""b"', "loss"]
    assert list(map(text.csv_cell, cells)) == expected
    assert text.log_entry("a\nb\rc\u2028d").splitlines() == ["a", r"  | b\rc\u2028d"]
    assert text.pairs({"a\nb": 1}) == r"a\nb 1"

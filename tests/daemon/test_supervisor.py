"""What the supervisor does between attempts, and how it ends a run."""

from tests.helpers.scripted import LAST_STEP, ScriptedDaemon, in_loop
from traind.core import messages as m
from traind.core.errors import EXIT_FAILED, EXIT_OK, EXIT_PREEMPTED, EXIT_USAGE
from traind.core.progress import Progress
from traind.core.steering import DataSkip


@in_loop
async def test_crashed_ranks_restart_from_memory_and_finish(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    slot = await ranks.snapshot(3)
    ranks.crash()
    ranks = await daemon.next_ranks()
    assert (type(ranks.plan.resume), ranks.plan.resume.slot) == (m.FromMemory, slot)
    assert (daemon.run.lifecycle.state, daemon.saved()) == ("recovering", [])
    await ranks.ready(3).finish()
    assert await daemon.exit == EXIT_OK
    assert daemon.saved() == [(LAST_STEP, "final")]
    assert (daemon.run.lifecycle.restarts, daemon.states()[-1]) == (1, "finished")


@in_loop
async def test_only_restarts_without_progress_count_towards_giving_up(tmp_path):
    daemon = ScriptedDaemon(tmp_path, max_restarts=1)
    for step in (1, 2, 3, 3):
        ranks = (await daemon.next_ranks()).ready(step - 1)
        await ranks.snapshot(step)
        ranks.crash()
    assert await daemon.exit == EXIT_FAILED
    end = daemon.run.records.journal.last_end
    assert (end.state, end.restarts, end.error.traceback) == ("failed", 3, "the traceback")
    assert daemon.saved() == [(3, "failure")]


@in_loop
async def test_a_mistake_in_the_config_is_not_retried_and_writes_nothing(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    (await daemon.next_ranks()).say(m.Failed("usage", "no such class"))
    assert await daemon.exit == EXIT_USAGE
    assert daemon.stored().is_empty


@in_loop
async def test_a_notice_drains_the_run_and_the_next_daemon_resumes_it(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    daemon.departure.announce("SIGTERM")
    await ranks.drain(7)
    assert await daemon.exit == EXIT_PREEMPTED
    assert daemon.saved() == [(7, "preempt")]
    assert daemon.states()[-3:] == ["running", "draining", "preempted"]
    ranks = await ScriptedDaemon(tmp_path).next_ranks()
    assert ranks.plan.resume == m.FromCheckpoint(daemon.stored().catalog.newest.id)


@in_loop
async def test_ranks_that_die_in_a_drain_leave_their_last_snapshot_saved(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    await ranks.snapshot(4)
    daemon.departure.announce("SIGTERM")
    await ranks.orders.get()
    ranks.crash()
    assert await daemon.exit == EXIT_PREEMPTED
    assert (daemon.saved(), daemon.run.lifecycle.restarts) == ([(4, "preempt")], 0)


@in_loop
async def test_a_divergence_sets_later_checkpoints_aside_and_skips_the_data(tmp_path):
    daemon = ScriptedDaemon(tmp_path, rollback_steps=10)
    ranks = (await daemon.next_ranks()).ready()
    await daemon.save(ranks, 5, 18)
    base, ahead = daemon.stored().catalog.checkpoints
    ranks.say(m.Diverged(Progress(step=20, position=42), "the loss is NaN", "rollback"))
    ranks.leave()
    plan = (await daemon.next_ranks()).plan
    assert plan.steering.skips == (DataSkip(step=10, epoch=0, position=42),)
    assert daemon.leader.snapshot is None or daemon.leader.snapshot.progress.step == 5
    await daemon.run.records.flush()
    catalog = daemon.stored().catalog
    assert (catalog.checkpoints, catalog.set_aside) == ([base], [ahead])


@in_loop
async def test_a_requested_rollback_ends_the_ranks_and_deletes_what_came_later(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    await daemon.save((await daemon.next_ranks()).ready(), 5, 9)
    target = daemon.stored().catalog.checkpoints[0].id
    command = daemon.commands.rollback(target)
    assert (await daemon.next_ranks()).plan.resume == m.FromCheckpoint(target)
    await daemon.commands.wait(command, 10)
    await daemon.leader.checkpointer.settle()
    assert (command.state, command.step, daemon.folders()) == ("done", 5, {target})

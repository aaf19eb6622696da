"""What one attempt makes of its ranks' messages."""

from tests.helpers.scripted import ScriptedDaemon, in_loop
from traind.core import messages as m
from traind.daemon.lead import leader


@in_loop
async def test_a_torn_slot_gives_way_to_the_whole_one(tmp_path, monkeypatch):
    monkeypatch.setattr(leader, "available_memory", lambda: 1 << 40)
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    await ranks.snapshot(1)
    whole = await ranks.snapshot(2)
    assert await ranks.snapshot(3, "steps", copies=1) != whole
    ranks.crash()
    assert (await daemon.next_ranks()).plan.resume.slot == whole
    assert daemon.saved() == []


@in_loop
async def test_with_one_slot_a_torn_snapshot_means_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(leader, "available_memory", lambda: 0)
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    await daemon.save(ranks, 1)
    await ranks.snapshot(2)
    await ranks.snapshot(3, copies=1)
    ranks.crash()
    resume = (await daemon.next_ranks()).plan.resume
    assert resume == m.FromCheckpoint(daemon.stored().catalog.newest.id)


@in_loop
async def test_a_failed_collective_gives_way_to_the_death_that_caused_it(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    ranks.say(m.Failed("peer", "connection reset"))
    ranks.say(m.RankExited(1, 3))
    await daemon.next_ranks()
    assert daemon.run.lifecycle.last_error.message == "rank 1 exited with code 3"


@in_loop
async def test_silent_ranks_are_restarted(tmp_path):
    daemon = ScriptedDaemon(tmp_path, hang_seconds=0.05)
    (await daemon.next_ranks()).ready()
    await daemon.next_ranks()
    assert daemon.run.lifecycle.last_error.kind == "hang"


@in_loop
async def test_an_order_outlives_the_ranks_that_first_got_it(tmp_path):
    daemon = ScriptedDaemon(tmp_path)
    ranks = (await daemon.next_ranks()).ready()
    command = daemon.commands.checkpoint()
    order = await ranks.orders.get()
    ranks.crash()
    ranks = (await daemon.next_ranks()).ready()
    assert await ranks.orders.get() == order
    await ranks.snapshot(1, order.reason, order)
    await daemon.commands.wait(command, 10)
    assert (command.state, daemon.saved()) == ("done", [(1, "request")])

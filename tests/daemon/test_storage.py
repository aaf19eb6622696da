"""Full and failing disks, the order of system calls, and the fence."""

import contextlib
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness import ENDLESS, RANDOM, assert_same_run


def need(*command):
    if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"needs a working `{command[0]}`")


@contextlib.contextmanager
def small_disk(folder, megabytes):
    """A file system that is mounted only in a namespace, and seen from here through /proc."""
    isolate = ["unshare", "--mount", "--map-root-user"]
    need(*isolate, "true")
    folder.mkdir(parents=True)
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*isolate, "sh", "-c", script, folder], **pipes) as holder:
        assert holder.stdout.readline() == b"\n"
        yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))


def test_a_really_full_disk(make_project):
    project = make_project(ENDLESS | {"model._target_": "toy.Ballasted", "checkpoint.keep_last": 1})
    project.slow_down()
    with small_disk(project.folder / "disk", 16) as disk:
        project.run_dir = disk / "run"
        project.change({"run_dir": str(project.run_dir), "recovery.grace_seconds": 6})
        daemon = project.start()
        daemon.wait_for_step(1)
        good = daemon.post("checkpoints")["step"]
        fill(disk)
        daemon.wait_for_step(good + 1)
        failed = daemon.post("checkpoints", expect=503)
        assert (failed["state"], "No space left" in failed["error"]) == ("failed", True)
        status = daemon.wait_for_step(daemon.status()["step"] + 20)
        assert "No space left" in status["last_error"]["message"]
        assert project.checkpoint_steps() == [good]
        steps = daemon.get("/v1/metrics/history", name="train/loss")["steps"]
        assert steps == list(range(1, max(status["step"], len(steps)) + 1))

        (disk / "filler").unlink()
        status = daemon.wait_for_status(lambda s: s["last_checkpoint"]["step"] > good, "a retry")
        daemon.wait_for_status(lambda status: status["last_error"] is None)
        good = daemon.post("pause")["step"]
        daemon.post("resume")
        fill(disk)
        daemon.wait_for_step(good + 1)
        daemon.send(signal.SIGTERM)
        assert "the last checkpoint could not be written" in daemon.finish(75)

        # Room for the small files of a start, and not for a checkpoint.
        with (disk / "filler").open("r+b") as filler:
            filler.truncate(filler.seek(0, 2) - (1 << 20))
        output = project.run(f"train.max_steps={good + 2}", expect=1)
        assert "the last checkpoint could not be written" in output
        assert project.checkpoint_steps() == [good]
        project.cli("verify", project.run_dir)
        (disk / "filler").unlink()
        assert f"resumed at step {good} " in project.run(f"train.max_steps={good + 2}")
        assert project.histories()["train/loss"]["steps"] == list(range(1, good + 3))


def test_files_are_synced_before_the_commit_and_the_commit_before_any_pruning(make_project):
    need("strace", "true")
    changes = {"checkpoint.every_steps": 5, "checkpoint.keep_last": 1, "cluster.ranks_per_node": 2}
    project = make_project(changes | {"model._target_": "toy.Ballasted"})
    trace = project.folder / "trace"
    calls = "trace=/^p?write,fsync,/^rename,/^unlink,/^mkdir"
    project.start(
        prefix=["strace", "-fy", "--seccomp-bpf", "-z", "-e", calls, "-o", trace]
    ).finish()

    written, unsynced, published, commits = set(), set(), set(), []
    for line in trace.read_text().splitlines():
        call = re.match(r"\d+ +p?(write|fsync|rename|unlink|mkdir)", line)
        paths = [Path(p) for p in re.findall(rf'({re.escape(str(project.store))}[^">]*)[">]', line)]
        if not call or not paths or (call[1] == "write" and f"<{project.store}" not in line):
            continue
        if call[1] == "write":
            written.add(paths[0])
            unsynced.add(paths[0])
        elif call[1] == "fsync":
            unsynced.discard(paths[0])
        elif call[1] == "mkdir" and paths[0] != project.store:
            unsynced.add(paths[0].parent)
        elif call[1] == "rename":
            assert paths[0] in written, f"the trace has no write for {line}"
            assert paths[0] not in unsynced, f"renamed before its fsync: {line}"
            if paths[1].name == "manifest.json":
                assert not unsynced, f"committed before these were durable: {unsynced}"
                commits.append(paths[1])
            else:
                assert not any(paths[1].is_relative_to(done.parent) for done in commits), line
            published.add(paths[1])
            unsynced.add(paths[1].parent)
        elif call[1] == "unlink" and paths[0] in published:
            assert len(commits) == 2, f"pruned before the next commit: {line}"
            assert commits[1].parent not in unsynced
            assert paths[0] == commits[0] or commits[0] not in published, "the manifest goes first"
            published.remove(paths[0])
    assert len(commits) == 2
    left = {path for path in (project.store / "checkpoints").rglob("*") if path.is_file()}
    assert len(left) > 6
    assert left == {path for path in published if "checkpoints" in path.parts}


@pytest.mark.parametrize(("when", "code"), [("1..2", 0), ("1+", 1)], ids=["passing", "lasting"])
def test_a_read_error_is_retried_and_never_taken_for_damage(make_project, when, code):
    need("strace", "true")
    project = make_project({"checkpoint.every_steps": 5, "recovery.max_restarts": 0})
    project.run()
    tensors = next(Path(project.checkpoints()[0]["location"]).glob("rank-0/batched/*"))
    inject = ["-e", "trace=/^preadv", "-e", f"inject=/^preadv:error=EIO:when={when}"]
    trace = project.folder / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-P", tensors, *inject, "-o", trace]
    output = project.start("train.max_steps=11", prefix=strace).finish(code)
    assert "INJECTED" in trace.read_text()
    assert "damaged" not in output
    assert ("resumed at step 10 " if code == 0 else "Input/output error") in output
    assert 10 in project.checkpoint_steps()


def running_with_a_checkpoint(make_project):
    project = make_project(ENDLESS)
    project.slow_down()
    project.tap()
    daemon = project.start()
    daemon.wait_for_step(1)
    return project, daemon, daemon.post("checkpoints")["step"]


def test_a_daemon_that_was_replaced_cannot_commit(make_project):
    first, stale, saved = running_with_a_checkpoint(make_project)
    second = make_project({"checkpoint.store": str(first.store), "train.max_steps": saved + 1})
    second.run()
    before = second.checkpoints()
    stale.send(signal.SIGTERM)
    assert "another traind has taken over" in stale.finish(1)
    assert second.checkpoints() == before


def test_a_daemon_that_is_replaced_in_mid_write_does_not_commit(make_project):
    first, stale, saved = running_with_a_checkpoint(make_project)
    writer = stale.hold_writer()
    stale.wait_for_step(saved + 1)
    segments = len(list(first.store.glob("history/*.json")))
    stale.post("checkpoints", expect=202, wait=0)
    stale.wait_for(lambda: len(list(first.store.glob("history/*.json"))) > segments)
    second = make_project({"checkpoint.store": str(first.store), "train.max_steps": saved + 1})
    second.run()
    manifests = sorted(first.store.rglob("manifest.json"))
    writer.resume()
    assert "another traind has taken over" in stale.finish(1)
    assert sorted(first.store.rglob("manifest.json")) == manifests


def test_a_commit_that_comes_just_after_a_takeover_is_neither_reported_nor_counted(make_project):
    first, stale, saved = running_with_a_checkpoint(make_project)
    stale.wait_for_step(saved + 1)
    first.plant("write-manifest", "hold")
    stale.post("checkpoints", expect=202, wait=0)
    first.wait_until_reached("write-manifest")
    second = make_project({"checkpoint.store": str(first.store), "train.max_steps": saved + 1})
    second.run()
    before = second.checkpoints()
    (first.store / "checkpoints" / "0001-000002").mkdir()  # as if it had not been swept yet
    first.release("write-manifest")
    output = stale.finish(1)
    assert (first.store / "checkpoints" / "0001-000002" / "manifest.json").exists()
    assert "another traind has taken over" in output
    assert "checkpoint 0001-000002" not in output
    assert second.checkpoints() == before


def under_a_tight_cgroup_limit():
    isolate = ["unshare", "--mount", "--map-root-user"]
    need(*isolate, "true")
    limit = (
        "mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup && echo 9000000 > memory.max && "
        'echo 0 > memory.current && echo file 0 > memory.stat && exec "$@"'
    )
    return [*isolate, "sh", "-c", limit, "sh"]


def test_under_a_tight_cgroup_limit_one_buffer_does_and_is_never_overwritten_unannounced(
    make_project, uninterrupted
):
    """Rank 0 hangs before it tells the daemon of the next snapshot, so no rank may begin it."""
    changes = RANDOM | {"cluster.ranks_per_node": 2}
    project = make_project(changes | {"checkpoint.every_steps": 2, "recovery.hang_seconds": 4})
    project.tap()
    project.plant("update-3", "hold")
    daemon = project.start(prefix=under_a_tight_cgroup_limit())
    project.wait_until_reached("update-3")
    project.plant("send-Staging", "hang")
    project.release("update-3")
    output = daemon.finish()
    assert "using one snapshot buffer, not two" in output
    assert "resumed at step 2 of 10 from memory" in output
    assert_same_run(project, uninterrupted(changes))

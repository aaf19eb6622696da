"""Runs whose store is a bucket. `make test-s3` repeats them against SeaweedFS."""

import json
import shutil
import signal
import threading

import pytest
import torch

from tests.harness import ENDLESS, RANDOM, assert_same_run, assert_same_weights
from tests.helpers.buckets import BACKEND_IS_DOWN, DROP, KEY_ID, SECRET, s3_error

# The ballast is one tensor of three parts.
LARGE = RANDOM | {
    "model._target_": "toy.Ballasted",
    "model.parts": 1,
    "model.megabytes": 17,
    "checkpoint.best": [{"metric": "val/loss", "mode": "min"}],
    "checkpoint.keep_last": 1,
}


def lose_the_machine(project):
    shutil.rmtree(project.run_dir)


def at_the_second_part(bucket, action):
    """From then on, `action` answers every request."""
    reached = threading.Event()

    def interfere(request):
        if "partNumber=2" in request.path:
            reached.set()
        return action(request) if reached.is_set() else None

    bucket.interfere = interfere
    return reached


def assert_nothing_is_left_over(bucket, project):
    """A pruned checkpoint's folder may still hold a tensor that a later one points to."""
    manifests = [f"checkpoints/{kept['id']}/manifest.json" for kept in project.checkpoints()]
    needed = {file for key in manifests for file in json.loads(bucket.read(key))["files"]}
    stored = {key for key in bucket.listing() if key.startswith("checkpoints/")}
    assert stored == {*manifests, *needed}
    assert bucket.uploads() == []


def test_a_run_moves_from_machine_to_machine(bucket, make_project, uninterrupted):
    project = make_project(LARGE | {"checkpoint.store": bucket.url})
    project.plant("update-6", "hold")
    daemon = project.start()
    project.wait_until_reached("update-6")
    command = daemon.post("pause", expect=202, wait=0)
    project.release("update-6")
    assert daemon.wait_for_command(command)["state"] == "done"
    before = daemon.status()
    losses = daemon.get("/v1/metrics/history", name="train/loss")
    assert (len(losses["steps"]), len(before["best"])) == (before["step"], 1)
    daemon.kill()
    lose_the_machine(project)

    daemon = project.start()
    after = daemon.wait_for_status(lambda s: s["state"] == "paused" and s["workers"])
    for name in ("run_id", "step", "lr", "best", "last_checkpoint"):
        assert after[name] == before[name]
    assert daemon.get("/v1/metrics/history", name="train/loss") == losses
    reached = at_the_second_part(bucket, lambda _: DROP)
    daemon.post("resume", expect=202, wait=0)
    daemon.wait_for(reached.is_set, "an upload")
    daemon.kill()
    assert bucket.uploads()
    bucket.interfere = None
    lose_the_machine(project)

    assert f"resumed at step {before['step']} " in project.run()
    reference = uninterrupted(LARGE)
    assert_same_run(project, reference)
    assert project.status()["best"] == reference.status()["best"]
    assert project.checkpoint_steps() == reference.checkpoint_steps()
    assert_nothing_is_left_over(bucket, project)

    newest = json.loads(project.cli("checkpoints", project.run_dir, "--json"))["checkpoints"][0]
    assert newest["location"] == f"s3://runs/{bucket.prefix}/checkpoints/{newest['id']}"
    project.cli("export", project.run_dir, project.folder / "out.pt")
    assert_same_weights(torch.load(project.folder / "out.pt"), reference.weights())
    project.cli("verify", project.run_dir)
    ballast = f"checkpoints/{newest['id']}/rank-0/0/model/ballast0"
    altered = b"\xff" + bucket.read(ballast)[1:]
    bucket.server.client.put_object(Bucket="runs", Key=f"{bucket.prefix}/{ballast}", Body=altered)
    assert "ballast0 does not match its checksum" in project.cli(
        "verify", project.run_dir, expect=1
    )


@pytest.mark.slow
def test_an_outage_in_the_middle_of_an_upload(bucket, make_project, uninterrupted):
    # moto would forget its objects if it were killed.
    outage = "gateway" if bucket.server.kind == "moto" else "server"

    def kill_the_server(request):
        bucket.server.kill()
        return request.forward()

    project = make_project(LARGE | {"checkpoint.store": bucket.url})
    project.plant("update-7", "hold")
    daemon = project.start("checkpoint.every_steps=9")
    project.wait_until_reached("update-7")
    good = daemon.wait_for_status(lambda status: status["last_checkpoint"])["last_checkpoint"]
    project.plant("update-10", "hold")
    at_the_second_part(bucket, kill_the_server if outage == "server" else lambda _: BACKEND_IS_DOWN)
    project.release("update-7")
    try:
        daemon.wait_for(lambda: " again: " in daemon.output, "a failed write")
        status = daemon.wait_for_step(8)
        assert status["last_checkpoint"] == good
    finally:
        bucket.interfere = None
        if outage == "server":
            bucket.server.kill()
            bucket.server.start()
    project.release("update-10")
    assert "damaged" not in daemon.finish()
    assert_nothing_is_left_over(bucket, project)
    assert_same_run(project, uninterrupted(LARGE))


def test_a_store_that_cannot_be_read_starts_no_new_run(bucket, make_project):
    project = make_project({"checkpoint.store": bucket.url})
    echo = f"<Message>{KEY_ID} is not known</Message>"
    bucket.interfere = lambda _: s3_error(403, "InvalidAccessKeyId", echo)
    output = project.run(expect=1)
    assert "cannot read the store" in output
    assert "InvalidAccessKeyId" in output
    assert KEY_ID not in output
    bucket.interfere = None
    absent = bucket.url.replace("runs", "absent")
    assert "NoSuchBucket" in project.run(f"checkpoint.store={absent}", expect=1)
    assert {line.split()[0] for line in bucket.requests} == {"GET"}
    assert not project.run_dir.exists()


def test_a_stale_daemon_that_wakes_up_changes_nothing(bucket, make_project):
    first = make_project(ENDLESS | {"checkpoint.store": bucket.url, "checkpoint.keep_last": 1})
    first.slow_down()
    stale = first.start()
    stale.wait_for_step(1)
    saved = stale.post("checkpoints")["step"]
    stale.wait_for_step(saved + 1)
    answers = [stale.get(f"/v1/{route}") for route in ("status", "checkpoints")]
    stale.send_to_all(signal.SIGSTOP)

    second = make_project({"checkpoint.store": bucket.url, "train.max_steps": saved + 1})
    assert f"resumed at step {saved} " in second.run()
    before = bucket.contents()
    stale.send_to_all(signal.SIGCONT)
    stale.send(signal.SIGTERM)
    assert "another traind has taken over" in stale.finish(1)
    assert bucket.contents() == before

    files = [path.read_bytes() for path in first.run_dir.rglob("*") if path.is_file()]
    written = b"".join([*before.values(), *files, f"{answers}{stale.output}".encode()])
    assert KEY_ID.encode() not in written
    assert SECRET.encode() not in written


@pytest.mark.seaweedfs  # slow
def test_loader_workers_can_use_obstore_after_a_resume(bucket, make_project, uninterrupted):
    changes = {"data.train._target_": "remote.Points", "data.num_workers": 1}
    project = make_project(RANDOM | changes | {"recovery": {"max_restarts": 0, "hang_seconds": 60}})
    project.environment["TOY_ENDPOINT"] = bucket.endpoint
    project.plant("update-5", "SIGTERM")
    project.run(expect=75)
    output = project.run(f"checkpoint.store={bucket.url}")
    assert "copying the run" in output
    assert "resumed at step 5 " in output
    assert_same_run(project, uninterrupted(RANDOM))

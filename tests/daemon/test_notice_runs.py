"""Each kind of notice drains a real run, which then resumes exactly."""

import time
from contextlib import closing

import pytest

from tests.harness import ENDLESS, RANDOM, assert_same_run
from tests.helpers.metadata import SERVICES, Aws, Service


def drain(project, daemon, point):
    daemon.wait_for_state("draining")
    project.release(point)
    output = daemon.finish(75)
    assert "Traceback" not in output
    return output


@pytest.mark.slow
def test_every_cloud_and_then_a_file_drain_one_run(make_project, uninterrupted):
    project = make_project(RANDOM | {"notices.file": "drain now"})
    with closing(Service()) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            project.environment[name] = proxy.url
        project.environment |= {"no_proxy": "", "NO_PROXY": ""}
        for step, (name, kind) in enumerate(SERVICES.items(), start=2):
            with closing(kind()) as service:
                project.plant(f"update-{step}", "hold")
                daemon = project.start(f"notices.cloud={name}", f"notices.endpoint={service.url}")
                project.wait_until_reached(f"update-{step}")
                daemon.wait_for(lambda: service.polls() > 1)
                assert daemon.status()["state"] == "running"
                service.reclaim()
                output = drain(project, daemon, f"update-{step}")
            assert service.cause in output
            assert "warning" not in output
            assert project.checkpoint_steps()[0] == step
        assert proxy.requests == []

    project.plant("update-7", "hold")
    daemon = project.start()
    project.wait_until_reached("update-7")
    (project.folder / "drain now").touch()
    assert "drain now appeared" in drain(project, daemon, "update-7")
    assert project.checkpoint_steps()[0] == 7

    assert "drain now, which was there before this start" in project.run()
    assert_same_run(project, uninterrupted(RANDOM))


def test_a_rebalance_recommendation_takes_a_checkpoint_and_training_goes_on(make_project):
    with closing(Aws()) as service:
        project = make_project(ENDLESS | {"notices": {"cloud": "aws", "endpoint": service.url}})
        project.slow_down()
        daemon = project.start()
        daemon.wait_for_step(1)
        service.warn()
        saved = daemon.wait_for_status(lambda status: status["last_checkpoint"])["last_checkpoint"]
        assert daemon.wait_for_step(saved["step"] + 5)["state"] == "running"
        service.reclaim()
        assert "AWS recommended a rebalance" in daemon.finish(75)
    assert [entry["reason"] for entry in project.checkpoints()] == ["preempt", "request"]


def test_the_time_limit_and_the_end_of_a_slurm_job_drain(make_project):
    project = make_project(ENDLESS)
    output = project.run("notices.time_limit_seconds=1", expect=75)
    assert "the time limit of 1 s is reached" in output

    project.environment["SLURM_JOB_END_TIME"] = str(int(time.time()) + 12)
    assert "the Slurm job ends in" in project.run(expect=75)

"""A script that is killed again and again ends with the bits of the unmodified one."""

import pytest

from tests.harness import needs_fsdp, slow
from tests.helpers.scripts import results_in, unmodified

LOOPS = [
    "epochs",
    "epochs workers=2",
    "epochs workers=3 persistent=True",
    "epochs kind=weighted workers=2 own=True",
    "epochs kind=distributed",
    "epochs kind=batches",
    "epochs kind=batches workers=1 persistent=True",
    "epochs kind=reshuffled workers=1",
    "epochs anew=True own=True",
    "epochs kind=stream",
    "epochs kind=stream workers=2",
    "epochs kind=stream workers=2 persistent=True",
    "epochs kind=placed",
    "epochs kind=placed workers=2 persistent=True",
    "by_hand",
    "cycling how=generator kind=distributed",
    "cycling how=peek-generator kind=distributed workers=2 persistent=True",
    "cycling how=wrapped kind=distributed workers=2",
    "cycling how=peek-wrapped",
    "cycling how=itertools workers=2",
    "cycling how=renewing",
    "endless workers=2 persistent=True",
    "laps",
    "zipped how=inside workers=1",
    "zipped how=outside",
    "zipped how=cycle",
    "zipped how=anew",
    "zipped how=lasting",
    "zipped how=slice",
    "accumulating",
    "compiled backend=aot_eager",
    slow("compiled"),
    "scheduled",
    "gan",
    "phases",
    "latecomer",
    "mining",
    "habits",
]


@pytest.mark.parametrize("arguments", LOOPS)
def test_a_loop_keeps_the_promise(make_script, arguments):
    make_script(arguments).assert_survives(unmodified(arguments.split()))


def test_a_script_with_no_seed_keeps_its_split(make_script):
    script, other = make_script("unseeded"), make_script("unseeded")
    other.run()
    script.run_dying("1,2")
    seed = script.origin().seed
    script.assert_ends_as(unmodified(["unseeded"], TOY_SEED=str(seed)))
    assert results_in(other.folder)[0][2] != results_in(script.folder)[0][2]


@pytest.mark.parametrize("wrap", ["ddp", pytest.param("fsdp", marks=needs_fsdp)])
def test_two_ranks_end_as_under_torchrun(make_script, wrap):
    script = make_script(f"parallel wrap={wrap}")
    script.assert_survives(unmodified(script.arguments, ranks=2), "cluster.ranks_per_node=2")


def test_three_ranks_end_as_if_uninterrupted(make_script):
    calm, script = make_script("parallel"), make_script("parallel")
    calm.run("cluster.ranks_per_node=3")
    script.assert_survives(results_in(calm.folder), "cluster.ranks_per_node=3")
    assert script.histories() == calm.histories()


@pytest.mark.gpu(2)
@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["epochs workers=1", "accumulating", "gan"])
def test_a_script_keeps_the_promise_on_the_device(make_script, device, arguments):
    script = make_script(arguments)
    script.environment["TOY_DEVICE"] = device
    resumes, output = script.run_dying("3")
    assert resumes, output
    script.assert_ends_as(unmodified(script.arguments, TOY_DEVICE=device))
    assert script.origin().device == device


@pytest.mark.gpu(3)
def test_logging_waits_for_no_device_and_loses_no_value(make_script, device):
    text = f"""
import torch, traind
weight = torch.zeros((), device="{device}", requires_grad=True)
optimizer = torch.optim.SGD([weight], 1.0)
run = traind.attach(weight=weight, optimizer=optimizer)
for step in run.steps(5):
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    if weight.is_cuda:
        torch.cuda._sleep(10**8)
        torch.cuda.set_sync_debug_mode("error" if 0 < step < 4 else "default")
    run.log(weight=weight)
    run.log(weight=weight + 1)
"""
    script = make_script(file="train.py", text=text)
    script.run("recovery.snapshot_share=0", "recovery.max_restarts=0")
    assert script.histories()["train/weight"]["values"] == [-0.5, -1.5, -2.5, -3.5, -4.5]

"""A mistake in a script is found early, and named."""

import ast
import contextlib
import re
from pathlib import Path

import pytest
import torch

from traind.core.config.loading import load_any_config
from traind.core.errors import UsageError
from traind.integrations.mistakes import refuse_builtin_enumerate
from traind.integrations.settings import keep_new_settings, settings_of

SET_UP = """
import itertools, kit, torch, traind
model, loader = kit.Net(), torch.utils.data.DataLoader(kit.Points(), 4)
optimizer = torch.optim.Adam(model.parameters())
def train(batches):
    for batch in batches:
        kit.train_on(batch, model, optimizer)
"""
ATTACH = "run = traind.attach(model=model, optimizer=optimizer)\n"
MISTAKES = {
    "print('hello')": "has ended without calling traind.attach",
    ATTACH + "train(loader)": "outside run.epochs, run.steps and run.batches",
    "train(loader)": "`optimizer` (Adam) steps and is not attached",
    "traind.attach(model=model); train(loader)": "(Adam) steps and is not attached",
    ATTACH: "no attached optimizer has taken a step",
    "run = traind.attach(head=model.head, optimizer=optimizer); train(run.batches(loader))": (
        "Adam has a weight of shape [9, 4] that none of the saved modules has"
    ),
    "traind.attach(model=model, best=0.5)": "cannot attach `best`: a float has no state_dict",
    ATTACH + "run.state['file'] = open(__file__); train(run.batches(loader))": "run.state.file",
    ATTACH + "run.log(losses=torch.ones(3))": "losses is of shape [3]",
    ATTACH + "for i, batch in enumerate(run.batches(loader)): pass": "train.py:9: the builtin enum",
    ATTACH + "(lambda b: train(x for _, x in enumerate(b)))(run.batches(loader))": "builtin enum",
    ATTACH + "train(itertools.islice(run.batches(loader), 3))": "islice around the loop",
    ATTACH
    + "for b, _ in zip(loader, run.steps(3)): train([b])": "Put run.steps or run.batches first",
    "import argparse; argparse.ArgumentParser().parse_args(['--typo'])": "unrecognized arguments",
    "def broken(:": "SyntaxError",
}


def test_each_mistake_ends_the_run_at_once(make_script):
    script = make_script(file="train.py")
    for number, (lines, cause) in enumerate(MISTAKES.items()):
        script.file.write_text(SET_UP + lines)
        output = script.run(f"run_dir=run-{number}", expect=2)
        assert cause in output
        assert "Traceback" not in output
        assert "restarting" not in output


def test_what_may_be_a_mistake_is_warned_of_and_the_drill_finds_the_step(make_script):
    lines = """
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
for step in run.steps(100):
    probe = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    probe.step()
    train([next(iter(loader))])
    scheduler.step()
"""
    script = make_script(file="train.py", text=SET_UP + ATTACH + lines.replace("100", "2"))
    assert "`scheduler`, a CosineAnnealingLR, is not attached" in script.run()
    script.file.write_text(SET_UP + ATTACH + lines)
    output = script.cli("drill", "train.py", "--steps", "5", expect=1)
    assert re.search(r"loses state on resume: .* differ at step [23], in:\n  optimizer\n", output)
    script.file.write_text(
        SET_UP + ATTACH + lines.replace("for step", "traind.attach(s=scheduler)\nfor step")
    )
    assert "exact: all state agrees" in script.cli("drill", "train.py", "--steps", "5", "--", "-x")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("sizes=(8,6)", 2, "rank 0 is at item 1 of 4 in run.batches after step 1, but rank 1"),
        ("sizes=(8,6) stream=True", 2, "but rank 1 has no more items after step 3"),
        ("stops=(2,1)", 1, "but rank 1 has left the loop after step 2"),
    ],
)
def test_ranks_with_different_loops_do_not_hang(make_script, arguments, code, cause):
    script = make_script(f"parallel {arguments}")
    assert cause in script.run("cluster.ranks_per_node=2", "recovery.max_restarts=0", expect=code)


def test_an_average_that_is_not_attached_fails_the_drill(make_script):
    lines = """
ema = torch.optim.swa_utils.AveragedModel(model)
for batch in run.batches(loader):
    train([batch])
    ema.update_parameters(model)
"""
    script = make_script(file="train.py", text=SET_UP + ATTACH + lines)
    output = script.cli("drill", "train.py", expect=1)
    assert "`ema`, a AveragedModel, changes in training and is not attached" in output


def test_a_resume_that_breaks_too_early_is_told_so_and_writes_nothing(make_script):
    lines = """
import faults
for epoch in run.epochs(3):
    model(torch.ones(2, 4))
    if run.catching_up:
        break
    for batch in run.batches(loader):
        faults.reach(f"step-{run.step}")
        train([batch])
torch.save(model.state_dict(), "final.pt")
"""
    script = make_script(file="train.py", text=SET_UP + ATTACH + lines)
    script.plant("step-5", "SIGKILL")
    output = script.run("checkpoint.every_steps=1", expect=2)
    assert "runs `model` above its inner loop" in output
    assert output.count("if not run.catching_up") == 1
    assert not (script.folder / "final.pt").exists()


def test_an_object_that_a_resume_does_not_attach_again_is_missed(make_script):
    script = make_script("latecomer")
    script.file.write_text(
        script.file.read_text().replace("epoch >= 2 and average is None", "epoch == 1")
    )
    script.environment["TOY_LIVES"] = "3"
    output = script.run("checkpoint.every_steps=1", expect=2)
    assert "attach was called inside a loop" in output
    assert "the run has the state of `average`" in output


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("enumerate(tqdm(run.batches(a)), 1)", True),
        (
            "job = traind.attach()\nbar = tqdm.tqdm(job.batches(a))\nfor x in enumerate(bar): pass",
            True,
        ),
        ("enumerate(zip(run.steps(3), a))", True),
        ("bar = run.batches(a)\nbar = tqdm(b)\nenumerate(bar)", False),
        ("bar = run.batches(a)\ndef f(bar): enumerate(bar)", False),
        ("run.batches(enumerate(a))", False),
        ("enumerate(table.batches(3))", False),
    ],
)
def test_the_builtin_enumerate_is_found_in_the_text(text, is_refused):
    with (
        pytest.raises(UsageError, match="in its place") if is_refused else contextlib.nullcontext()
    ):
        refuse_builtin_enumerate(ast.parse(text), Path("train.py"))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.epochs=3", "train.epochs: not for a script"),
        ("optimizer.lr=1", "optimizer: not for a script"),
        ("recovery.on_nonfinite=skip", "recovery.on_nonfinite: not for a script"),
        ("cluster.strategy=fsdp", "cluster.strategy: not for a script"),
        ("checkpoint.overlap=weights", "checkpoint.overlap: not for a script"),
        ("lr=0.1", "lr: unknown key. The script's own arguments go after --"),
        ("data.txt", "The script's own arguments go after --"),
        ("script=absent.py", "there is no file"),
    ],
)
def test_a_key_that_cannot_apply_is_refused_by_name(override, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        load_any_config(Path(__file__), [override])


def test_accepted_milestones_are_still_numbers():
    def scheduler(milestone):
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [milestone])

    old, new = scheduler(30), scheduler(20)
    state = {"s": old.state_dict()}
    keep_new_settings({"s": new}, state, settings_of("s", old), settings_of("s", new))
    assert state["s"]["milestones"] == {20: 1}


def test_shapes_that_torch_compile_makes_dynamic_are_warned_of(make_script):
    assert "Pass dynamic=False" in make_script("compiled backend=eager dynamic=None").run()

"""A loss that is a mean over tokens gives the whole batch's gradient, however the batch is cut."""

import language
import pytest
import torch
from torch.utils.data import default_collate

from tests.harness import EXTRAS, needs_fsdp, slow

LABELLED = [3, 32, 0, 4, 32]
TEXTS = {"_target_": "language.Texts", "labelled": LABELLED}
LANGUAGE = {
    "model": {"_target_": "language.model"},
    "data": {
        "train": TEXTS,
        "val": TEXTS,
        "batch_size": 4,
        "micro_batch_size": 1,
        "shuffle": False,
    },
    "optimizer": {"_target_": "torch.optim.SGD", "lr": 1.0},
    "train.max_steps": 2,
}


@pytest.mark.parametrize(
    ("step", "strategy"),
    [
        (None, "ddp"),
        ("language.step", "ddp"),
        pytest.param(None, "fsdp", marks=[needs_fsdp, *slow().marks]),
        pytest.param("language.step", "fsdp", marks=[needs_fsdp, *slow().marks]),
    ],
)
def test_it_matches_transformers_on_the_whole_batch(make_project, step, strategy):
    """One micro-batch has no label, and the second batch leaves a rank idle."""
    cluster = {"ranks_per_node": 2, "strategy": strategy}
    project = make_project(LANGUAGE | {"step": step, "cluster": cluster}, EXTRAS)
    project.run()

    torch.manual_seed(0)
    model, texts, losses = language.model(), language.Texts(LABELLED), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for indices in (range(4), [4]):
        optimizer.zero_grad()
        loss = model(**default_collate([texts[index] for index in indices])).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.testing.assert_close(dict(project.weights()), dict(model.state_dict()))
    histories = project.histories()
    assert histories["train/loss"]["values"] == pytest.approx(losses, rel=1e-5)
    whole_set = model(**default_collate([texts[index] for index in range(5)])).loss.item()
    assert histories["val/loss"]["values"] == pytest.approx([whole_set], rel=1e-5)

"""Common habits of PyTorch code that a resume or a second rank could silently break."""

import extras
import pytest
import torch
import toy

from tests.harness import assert_same_run, needs_fsdp
from tests.helpers.plain_loop import train_by_hand


def test_a_model_that_folds_its_adapter_in_for_an_evaluation_resumes_exactly(
    make_project, uninterrupted
):
    changes = {"model._target_": "idioms.Adapted", "data.micro_batch_size": 2}
    project = make_project(changes)
    project.plant("load-val-4", "SIGTERM")
    project.run(expect=75)
    project.run()
    assert_same_run(project, uninterrupted(changes))


def test_what_a_hook_does_after_a_validation_is_done_once_and_lasts(make_project):
    project = make_project({"hooks": [{"_target_": "idioms.Plateau"}], "ema": {}})
    project.plant("val_ema", "SIGTERM")
    project.run(expect=75)
    project.run()

    def by_hand(step, optimizer):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (step // 4)
        for weight in optimizer.param_groups[0]["params"][:2]:
            weight.requires_grad_(step >= 4)

    expected, _ = train_by_hand(10, before_step=by_hand)
    torch.testing.assert_close(project.weights(), expected, rtol=0, atol=0)


def test_steps_that_freeze_and_thaw_weights_train_on_all_ranks_samples(make_project):
    """The last batch of an epoch has one sample, so one rank takes no part in it."""
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.1}
    optimizers = {
        name: {"params": rf"^{name}\.", "loss": loss, "optimizer": sgd}
        | {"step": {"_target_": "idioms.toggling_step", "_partial_": True, "learner": name}}
        for name, loss in {"a": "chase", "b": "settle"}.items()
    }
    changes = {"model._target_": "extras.Pair", "step": None, "optimizer": None, "data.val": None}
    changes |= {"optimizers": optimizers, "data.train.size": 19, "train.max_steps": 8}
    project = make_project(changes | {"cluster.ranks_per_node": 2})
    project.run()

    torch.manual_seed(0)
    pair = extras.Pair()
    for x in 2 * toy.Points(19).x.split(6):
        for half, loss in [(pair.a, "chase"), (pair.b, "settle")]:
            pair.zero_grad()
            pair.losses(x)[loss].backward()
            torch.optim.SGD(half.parameters(), 0.1).step()
    torch.testing.assert_close(project.weights(), pair.state_dict())


def test_a_module_whose_layout_has_changed_converts_its_saved_state(make_project):
    project = make_project({"model._target_": "idioms.Reformed", "optimizer.lr": 0})
    project.run("train.max_steps=2")
    (project.folder / "upgraded").touch()
    project.run()
    assert torch.equal(project.weights()["last.bias"], -train_by_hand(0)[0]["last.bias"])


@pytest.mark.slow
def test_a_metric_that_keeps_lists_on_more_ranks_than_have_a_batch(make_project):
    from sklearn.metrics import roc_auc_score

    auroc = {"_target_": "torchmetrics.AUROC", "task": "multiclass", "num_classes": 2}
    changes = {"eval_step": "idioms.scores", "metrics": {"auroc": {"metric": auroc}}}
    changes |= {"data.batch_size": 18, "train.max_steps": 1, "cluster.ranks_per_node": 3}
    project = make_project(changes)
    project.run()
    net, val = toy.Net(), toy.Points(10, "val")
    net.load_state_dict(project.weights())
    expected = roc_auc_score(val.y, net(val.x).softmax(1)[:, 1].detach())
    assert project.status()["metrics"]["val/auroc"] == pytest.approx(expected)


@needs_fsdp
@pytest.mark.slow
def test_lightning_under_fsdp_counts_no_batch_that_only_keeps_a_rank_company(make_project):
    changes = {"model._target_": "idioms.counting_module", "step": None, "optimizer": None}
    changes |= {"cluster": {"ranks_per_node": 2, "strategy": "fsdp"}, "data.val.size": 8}
    project = make_project(changes)
    project.run()
    assert project.histories()["val/seen"]["values"] == [8, 8, 8]

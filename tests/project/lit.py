"""A `LightningModule` with the habits that Lightning's manual teaches."""

import os
import time

import faults
import lightning
import torch
import torchmetrics
import toy
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torchmetrics.classification import MulticlassAccuracy, MulticlassPrecision, MulticlassRecall


class Inner(lightning.LightningModule):
    def __init__(self, lazy):
        super().__init__()
        self.net = toy.Net()
        if lazy:
            self.net.first = torch.nn.LazyLinear(16)

    def forward(self, x):
        return self.net(x * (1 + 0.1 * self.global_step + 0.2 * self.current_epoch))


class Recording(ReduceLROnPlateau):
    """It keeps the values that it was given."""

    def __init__(self, optimizer):
        super().__init__(optimizer, "max", factor=0.5, patience=0)
        self.given = []

    def step(self, value):
        self.given.append(float(value))
        super().step(value)


class Module(lightning.LightningModule):
    def __init__(self, monitor="train_loss_epoch", interval="epoch", form="dict", lazy=False):
        super().__init__()
        self.save_hyperparameters()
        self.inner = Inner(lazy)
        self.accuracy = MulticlassAccuracy(2, average="micro")
        self.by_step, self.seen = torchmetrics.SumMetric(), torchmetrics.SumMetric()
        self.both = torchmetrics.MetricCollection(
            {"precision": MulticlassPrecision(2), "recall": MulticlassRecall(2)}
        )
        self.losses, self.val_sizes, self.batches = [], [], 0

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.inner(x)
        loss = torch.nn.functional.cross_entropy(logits, y)
        self.losses.append(loss)
        self.batches, self.last_time = self.batches + 1, time.time()
        self.accuracy(logits, y)
        self.both.update(logits, y)
        self.by_step(len(x))
        self.log("loss", loss)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("by_index", loss, on_step=False, on_epoch=True, batch_size=1 + batch_idx)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("by_step", self.by_step)
        self.log_dict(self.both, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("stacked", torch.stack(self.losses).mean())
        self.log("stack_size", float(len(self.losses)), sync_dist=True)
        self.log("batches", float(self.batches))
        self.log("by_step_total", self.by_step.compute())
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        loss = torch.nn.functional.cross_entropy(self.inner(x), y)
        self.val_sizes.append(len(x))
        self.seen.update(len(x))
        self.log("val_loss", loss)
        self.log("val_by_index", loss, batch_size=1 + batch_idx)
        self.log("seen", self.seen)
        return loss

    def on_validation_epoch_end(self):
        self.log("val_size", float(sum(self.val_sizes)), sync_dist=True)
        self.val_sizes.clear()

    def on_train_start(self):
        ranks = self.global_rank, self.local_rank, self.trainer.num_devices
        faults.append("ranks", (*ranks, int(os.environ.get("LOCAL_RANK", 0))))

    def configure_optimizers(self):
        optimizer, given = torch.optim.SGD(self.parameters(), 0.1), self.hparams
        if given.form == "dict":
            self.plateau = Recording(optimizer)
            entry = {"scheduler": self.plateau, "monitor": given.monitor}
            entry |= {"interval": given.interval, "strict": given.monitor != "absent"}
            return {"optimizer": optimizer, "lr_scheduler": entry}
        scheduler = StepLR(optimizer, 1, 0.5)
        return {
            "list and one": ([optimizer], scheduler),
            "list and dict": ([optimizer], {"scheduler": scheduler, "interval": "step"}),
            "two lists": ([optimizer], [scheduler]),
            "dict in a list": [{"optimizer": optimizer, "lr_scheduler": scheduler}],
            "no scheduler": ([optimizer], []),
        }[given.form]

"""Tells three cultivars apart in the UCI wine data. `lightning.Trainer` can train this file too."""

import lightning
import torch
import torchmetrics
from sklearn.datasets import load_wine
from torch import nn


def wines(split):
    """Every fourth wine is held out."""
    features, labels = map(torch.tensor, load_wine(return_X_y=True))
    is_val = torch.arange(len(labels)) % 4 == 0
    features = (features - features[~is_val].mean(0)) / features[~is_val].std(0)
    chosen = is_val if split == "val" else ~is_val
    return torch.utils.data.TensorDataset(features[chosen].float(), labels[chosen])


class Classifier(lightning.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(13, width), nn.ReLU(), nn.Linear(width, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        features, labels = batch
        loss = nn.functional.cross_entropy(self.net(features), labels)
        self.log("entropy", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        features, labels = batch
        logits = self.net(features)
        self.accuracy.update(logits, labels)
        self.log_dict(
            {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": self.accuracy}
        )

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.hparams.lr, total_steps=steps
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

"""One job in three frameworks: two epochs of 8 steps, with shuffling, augmentation and dropout.

With `own`, each saves and resumes as its manual says. Its checkpoint is of step 3, and the signal
comes just before step 4 would use its batch, so that no step is lost for want of a checkpoint.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import traind

EPOCHS, BATCH, SAVED_STEP = 2, 4, 3


class Points(Dataset[dict[str, Any]]):
    def __len__(self) -> int:
        return 8 * BATCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"index": index, "x": torch.arange(4.0).mul(index).sin() + 0.1 * torch.randn(4)}


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 1))
        self.steps = 0

    def forward(self, index: torch.Tensor, x: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.steps == SAVED_STEP and os.environ.get("INTERRUPT"):
            os.kill(os.getpid(), signal.SIGTERM)  # whoever survives it finishes this step
        self.steps += 1
        with Path("samples").open("a") as file:
            print(*index.tolist(), file=file)
        return {"loss": (self.layers(x) - x.sum(1, keepdim=True)).square().mean()}


def with_transformers(model: Net, resume: str) -> None:
    import transformers

    saving: dict[str, Any] = (
        {"save_steps": SAVED_STEP} if resume == "own" else {"save_strategy": "no"}
    )
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        use_cpu=True,
        **saving,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=Points())
    if resume == "traind":
        traind.attach(trainer)
    trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))


def with_lightning(model: Net, resume: str) -> None:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return self.model(**batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 0.01)

    # Lightning finishes the step in which the signal comes.
    saver = ModelCheckpoint("out", "last", every_n_train_steps=SAVED_STEP + 1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=EPOCHS, logger=False, callbacks=[saver]
    )
    if resume == "traind":
        traind.attach(trainer)
    saved = next(Path("out").glob("last.ckpt"), None)
    trainer.fit(Module(), DataLoader(Points(), BATCH, shuffle=True), ckpt_path=saved)


def with_accelerate(model: Net, resume: str) -> None:
    from accelerate import Accelerator

    accelerator, plain = Accelerator(cpu=True), DataLoader(Points(), BATCH, shuffle=True)
    wrapped, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 0.01), plain
    )
    run = traind.attach(accelerator) if resume == "traind" else None
    first = loader
    if Path("out").exists():
        accelerator.load_state("out")
        first = accelerator.skip_first_batches(loader, SAVED_STEP)
    for epoch in run.epochs(EPOCHS) if run else range(EPOCHS):
        for batch in run.batches(loader) if run else loader if epoch else first:
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if resume == "own" and model.steps == SAVED_STEP and os.environ.get("INTERRUPT"):
                accelerator.save_state("out")


if __name__ == "__main__":
    torch.manual_seed(0)
    net = Net()
    globals()[f"with_{sys.argv[1]}"](net, sys.argv[2])
    torch.save(net.state_dict(), "weights.pt")

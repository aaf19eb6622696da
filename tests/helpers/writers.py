"""Checkpoints that other tools write themselves, with no traind in them."""

import language
import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Lit(lightning.LightningModule):
    """It has the weights of `toy.Net` by the same names."""

    forward, loss = toy.Net.forward, toy.Net.loss

    def __init__(self):
        super().__init__()
        for name, layer in toy.Net().named_children():
            self.add_module(name, layer)

    def training_step(self, batch, _):
        return self.loss(*batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class ValidatingLit(Lit):
    def validation_step(self, batch, _):
        self.log("loss", self.loss(*batch)["loss"])


def fit_lightning(folder, validates=False, accumulate=1, **limits):
    """4 epochs of 6 steps. It saves after every epoch and every third step, and at the end."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = ValidatingLit() if validates else Lit()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=4,
        accumulate_grad_batches=accumulate,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_last=True),
            ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=3),
        ],
        **limits,
    )
    val = DataLoader(toy.Points(10, "val"), 6) if validates else None
    trainer.fit(module, DataLoader(toy.Points(36), 6 // accumulate), val)
    trainer.save_checkpoint(folder / "after-fit.ckpt")
    trainer.save_checkpoint(folder / "weights-only.ckpt", weights_only=True)
    return module.state_dict()


def fit_transformers(folder):
    """2 epochs of 4 steps, in the data's own order. It saves after every step."""
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return range(len(self.train_dataset))

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    model = language.model()
    InOrder(model, arguments, train_dataset=language.Texts([8] * 8)).train()
    return model.state_dict()

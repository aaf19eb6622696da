"""The reference: a training loop as anyone would write it, with no traind in it."""

import torch
import toy
from torch.utils.data import DataLoader


def train_by_hand(
    steps,
    *,
    model=toy.Net,
    optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
    scheduler=None,
    interval="step",
    batch_size=6,
    micro_batch_size=6,
    size=22,
    clip_norm=None,
    leave_out=(),
    before_step=lambda step, optimizer: None,
    device="cpu",
):
    """`leave_out` has the numbers of batches to pass over, counted from 0 across epochs."""
    torch.set_num_threads(1)
    loader = DataLoader(toy.Points(size), batch_size, generator=torch.Generator())
    val = toy.Points(10, "val")
    torch.manual_seed(0)
    net = model().to(device)
    optimizer = optimizer(net.parameters())
    scheduler = scheduler and scheduler(optimizer)
    history = {"train/loss": [], "val/loss": [], "lr/default": []}
    number = -1
    while len(history["train/loss"]) < steps:
        for x, y in loader:
            number += 1
            if len(history["train/loss"]) == steps:
                return net.cpu().state_dict(), history
            if number in leave_out:
                continue
            before_step(len(history["train/loss"]), optimizer)
            optimizer.zero_grad()
            x, y = x.to(device), y.to(device)
            total = 0.0
            for part in zip(x.split(micro_batch_size), y.split(micro_batch_size), strict=True):
                loss = net.loss(*part)["loss"]
                (loss * (len(part[0]) / len(x))).backward()
                total += loss.item() * len(part[0])
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(net.parameters(), clip_norm)
            history["lr/default"].append(optimizer.param_groups[0]["lr"])
            history["train/loss"].append(total / len(x))
            optimizer.step()
            if scheduler and interval == "step":
                scheduler.step()
        with torch.no_grad():
            loss = net.eval().loss(val.x.to(device), val.y.to(device))["loss"]
            history["val/loss"].append(loss.item())
        net.train()
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(history["val/loss"][-1])
        elif scheduler and interval == "epoch":
            scheduler.step()
    return net.cpu().state_dict(), history

"""Trains a small GPT on bytes, in a loop of its own. The lines for traind are marked.

Train:   traind run train.py                  Interrupt it at will: the same command resumes it.
Look:    traind status runs/train
Longer:  traind run train.py --accept-changes -- --epochs 12
"""

import argparse

import torch
from bytegpt import ByteGPT, Text, step
from torch.utils.data import DataLoader

import traind  # traind

# Text files or folders. None means the source of Python's standard library.
FILES: list[str] = []
CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--samples", type=int, default=6400, help="windows of text in an epoch")
    parser.add_argument("--lr", type=float, default=4e-3)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = ByteGPT(width=96, layers=3, heads=4, context=CONTEXT).to(device)
    loader = DataLoader(Text("train", FILES, CONTEXT, args.samples), batch_size=32)
    held_out = DataLoader(Text("val", FILES, CONTEXT, args.samples // 10), batch_size=32)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.98), weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 50, 0.999**n))

    run = traind.attach(model=model, optimizer=optimizer, scheduler=scheduler)  # traind
    for _ in run.epochs(args.epochs):  # traind; it was range(args.epochs)
        model.train()
        for batch in run.batches(loader):  # traind; it was loader
            loss = step(model, batch.to(device))["loss"]
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            run.log(loss=loss)  # traind, for the dashboard

        model.eval()
        with torch.no_grad():
            losses = [step(model, batch.to(device))["loss"] for batch in held_out]
        run.log({"val/loss": torch.stack(losses).mean()})  # traind, for the dashboard


if __name__ == "__main__":
    main()

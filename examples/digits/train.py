"""The CNN of digits.py, in a loop of its own, with early stopping. Needs scikit-learn.

traind run examples/digits/train.py
"""

import torch
from digits import Digits, cnn
from torch.nn import functional
from torch.utils.data import DataLoader

import traind

EPOCHS, PATIENCE = 20, 5

torch.manual_seed(0)
model = cnn(width=16)
loader = DataLoader(Digits("train"), batch_size=64, shuffle=True, num_workers=1)
held_out = Digits("val")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, EPOCHS * len(loader))

run = traind.attach(model=model, optimizer=optimizer, scheduler=scheduler)
run.state.update(best_loss=float("inf"), best_epoch=0)  # a resume puts the saved values back
for epoch in run.epochs(EPOCHS):
    model.train()
    for images, labels in run.batches(loader):
        loss = functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        run.log(loss=loss)

    model.eval()
    with torch.no_grad():
        logits = model(held_out.images)
    val_loss = functional.cross_entropy(logits, held_out.labels).item()
    accuracy = (logits.argmax(1) == held_out.labels).float().mean().item()
    run.log({"val/loss": val_loss, "val/accuracy": accuracy})
    if val_loss < run.state["best_loss"]:
        run.state.update(best_loss=val_loss, best_epoch=epoch)
    elif epoch - run.state["best_epoch"] >= PATIENCE:
        break

print(f"accuracy {accuracy:.4f} after {epoch + 1} epochs")

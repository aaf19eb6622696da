# A CNN on scikit-learn's handwritten digits, with averaged weights and best tracking.
# Needs: pip install scikit-learn torchmetrics
model: {_target_: digits.cnn, width: 32}
criterion: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 0.05}
data:
  train: {_target_: digits.Digits, split: train}
  val: {_target_: digits.Digits, split: val}
  batch_size: 64
  drop_last: true
optimizer: {_target_: torch.optim.AdamW, lr: 3e-3}
scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: "${total_steps}"}
warmup: {steps: 20}
train: {epochs: 20, scheduler_interval: step}
ema: {decay: 0.99, warmup_steps: 50}
metrics:
  accuracy:
    metric: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 10}
checkpoint:
  best: [{metric: val_ema/accuracy, mode: max}]

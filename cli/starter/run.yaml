# Train:   traind run run.yaml        Interrupt it at will: the same command resumes it.
# Look:    traind status runs/run
# Change a value from the command line like this: traind run run.yaml train.epochs=12
seed: 0

# `_target_` names a class or function, here one in bytegpt.py. The other keys are its arguments.
model: {_target_: bytegpt.ByteGPT, width: 96, layers: 3, heads: 4, context: &context 64}
step: bytegpt.step

data:
  train:
    _target_: bytegpt.Text
    split: train
    files: &files []  # text files or folders; none means the source of Python's standard library
    context: *context
    samples: 6400     # an epoch is this many windows of text, drawn at random
  val: {_target_: bytegpt.Text, split: val, files: *files, context: *context, samples: 640}
  batch_size: 32

optimizer: {_target_: torch.optim.AdamW, lr: 4e-3, betas: [0.9, 0.98], weight_decay: 0.01}
scheduler:
  _target_: torch.optim.lr_scheduler.SequentialLR
  milestones: [50]
  schedulers:
    - {_target_: torch.optim.lr_scheduler.LinearLR, start_factor: 0.02, total_iters: 50}
    - {_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.999}

train: {epochs: 8, scheduler_interval: step, clip_norm: 1.0}
checkpoint: {every_steps: 100, keep_last: 3}

# A GAN that learns eight clusters on a ring. In each step the critic updates, then the generator.
model: {_target_: ring.Gan, width: 128}
eval_step: ring.judge
data:
  train: {_target_: ring.Ring, size: 128000}
  val: {_target_: ring.Ring, size: 2048}
  batch_size: 256
optimizers:
  critic:
    params: '^critic\.'
    step: ring.critic_step
    optimizer: &adam {_target_: torch.optim.Adam, lr: 1e-3, betas: [0.5, 0.99]}
    scheduler: &cosine {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: "${total_steps}"}
  generator:
    params: '^generator\.'
    step: ring.generator_step
    optimizer: *adam
    scheduler: *cosine
train: {epochs: 6, scheduler_interval: step, threads: 1}

# SGD with momentum: two epochs at a constant warm-up lr of 0.01, then 0.1, falling tenfold at every
# fourth epoch. Biases get twice the lr, and neither they nor the norm layers decay.
recipe: recipes/images
optimizer:
  type: SGD
  lr: 0.1
  momentum: 0.9
  weight_decay: 1e-4
  paramwise_options: {bias_lr_mult: 2, bias_decay_mult: 0, norm_decay_mult: 0}
scheduler:
  type: step
  by_epoch: true
  step_size: 4ep
  gamma: 0.1
  warmup: 2ep
  warmup_type: constant
  warmup_factor: 0.1
train: {epochs: 10, batch_size: 64}
eval: {metric: accuracy, goal: max}

# Order pre-training. With no data.path it trains on simulated clips.
recipe: recipes/frame_order
loss: {sigma: 1.0}
optimizer: {type: AdamW, lr: 2e-3, weight_decay: 0.05}
scheduler: {type: cosine, warmup: 5%}
train: {max_steps: 1000, batch_size: 64, clip_grad_norm: 1.0}
eval: {every: 20%, metric: pair_accuracy, goal: max, weights: last}
checkpoint: {every: 1min}
log: {every: 20%}

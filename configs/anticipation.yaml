# Action anticipation, sized for a few hundred segments with about one frame a second.
# With no data.path it trains on simulated videos. trainlib's manual has DCR's own settings.
#   accelerate launch train.py --config configs/anticipation.yaml --data.path FOLDER
recipe: recipes/anticipation
data: {observed: 16, gap: 1, action: 4, noise: 0.5, bias: 0.25, stretch: 1.5}
loss: {classification: 4, balance: 0}
optimizer: {type: AdamW, lr: 1e-3, weight_decay: 0.3}
scheduler: {type: cosine, warmup: 5%}
train: {epochs: 40, batch_size: 32, micro_batch_size: 16, clip_grad_norm: 5}
# The validation segments pick nothing: the last weights are the result.
eval: {every: 20%, metric: top1, goal: max, weights: last}
checkpoint: {every: 1min}
log: {every: 20%}

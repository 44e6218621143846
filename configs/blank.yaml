# `python train.py --help` lists the settings. The command line overrides them: --optimizer.lr 3e-3
recipe: recipes/blank.py
data: {samples: 5000}  # For build_data.
model: {width: 64}  # For build_model.
loss: {}  # For compute_loss.
optimizer: {type: AdamW, lr: 1e-2}
scheduler: {type: cosine, warmup: 5%}
train: {epochs: 20, batch_size: 128}
eval: {every: 5ep, metric: mae, goal: min}
log: {every: 5ep}

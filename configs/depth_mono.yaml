# Depth from video alone. With no data.path it trains on a rendered scene.
#   accelerate launch train.py --config configs/depth_mono.yaml --data.path FOLDER
recipe: recipes/depth
data: {size: [48, 64], gap: 5, zoom: 1.5, tint: 0.4}
loss: {smoothness: 0.09}  # The papers' 0.001 is for streets, and far more frames.
optimizer: {type: Adam, lr: 2e-3}
scheduler: {type: linear, warmup: 5%}
train: {max_steps: 1500, batch_size: 8, threads: 1}  # Nets this small gain nothing from more.
# True depth picks nothing: the last weights are the result.
eval: {every: 10%, weights: last}
checkpoint: {every: 1min}
log: {every: 10%}

# Depth from stereo pairs. With no data.path it trains on a rendered scene.
#   accelerate launch train.py --config configs/depth_stereo.yaml --data.path FOLDER
recipe: recipes/depth
data:
  video: false
  stereo: true
  size: [56, 64]
  flip: true
  zoom: 1.5
  disparity_scale: 3  # As in Middlebury's third-size files.
loss: {smoothness: 0.04}
optimizer: {type: Adam, lr: 1e-3}
scheduler: {type: linear, warmup: 5%}
train: {max_steps: 800, batch_size: 8}
# True depth picks nothing: the last weights are the result.
eval: {every: 10%, weights: last}
checkpoint: {every: 1min}
log: {every: 10%}

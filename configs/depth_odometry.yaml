# Depth and the camera's motion from a short KITTI sequence, with nets that a CPU can train.
# With no data.path it trains on a rendered scene.
#   accelerate launch train.py --config configs/depth_odometry.yaml --data.path kitti_odometry \
#       --data.train_list train.txt --data.val_list val.txt
recipe: recipes/depth
data: {size: [48, 160], gap: 1, block: 10, flip: true, tint: 0.4}
model: {features: 0, pose_step: 0.01, mirror: true}
loss: {smoothness: 0.01}
optimizer: {type: Adam, lr: 2e-3}
scheduler: {type: linear, warmup: 5%}
train: {max_steps: 400, batch_size: 4}
# The true poses pick nothing: the last weights are the result.
eval: {every: 25%, at_start: true, weights: last}
checkpoint: {every: 1min}
log: {every: 25%}

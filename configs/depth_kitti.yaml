# FeatDepth's settings, for a GPU. It needs the extra `vision`. The manual has the commands for
# its two stages and for scoring. With no data.path it trains on a rendered scene.
#   accelerate launch train.py --config configs/depth_kitti.yaml --data.path kitti_raw \
#       --data.train_list train_files.txt --data.val_list val_files.txt
recipe: recipes/depth
data: {size: [320, 1024], video: true, stereo: true, gap: 1, flip: true, tint: 0.4}
model:
  encoder: resnet50.a1_in1k  # The paper starts from torchvision's weights: resnet50.tv_in1k
  pose_encoder: resnet18.a1_in1k
  width: 32
  scales: 4
  features: 64
  # In metres. The papers' 0.1, 100 and 0.01 are in units of which the baseline is 0.1.
  min_depth: 0.54
  max_depth: 540
  pose_step: 0.054
loss: {smoothness: 1e-3, curvature: 1e-3, feature_metric: 1e-3}
optimizer: {type: Adam, lr: 1e-4}
scheduler:
  type: step
  milestones: [20ep, 30ep]
  gamma: 0.5
  warmup: 500
  warmup_factor: 0.333333
train: {epochs: 40, batch_size: 8, micro_batch_size: 2, clip_grad_norm: 35, num_workers: 4}
# True depth picks nothing: the last weights are the result.
eval: {at_start: true, weights: last}
checkpoint: {every: 30min}

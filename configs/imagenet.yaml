# ResNet-18 on ImageNet, with DI-engine's settings. It needs the extra `vision`, and a folder with
# train/ and val/, each with a folder for each class.
#   accelerate launch train.py --config configs/imagenet.yaml --data.path FOLDER
recipe: recipes/images
data: {size: 224, crop: 0.08, flip: true, eval_crop: 0.875}
model: {name: resnet18, pretrained: false}
optimizer: {type: SGD, lr: 0.01, momentum: 0.9, weight_decay: 1e-4}
scheduler:
  type: step
  by_epoch: true
  step_size: 30ep
  gamma: 0.1
  warmup: 4ep  # Epochs 0 to 3 have a rate of 1e-4.
  warmup_type: constant
  warmup_factor: 0.01
# DI-engine takes 32 images on each GPU, so multiply batch_size by the number of yours.
train: {epochs: 200, batch_size: 32, num_workers: 4}
eval: {metric: accuracy, goal: max}
checkpoint: {every: 30min}
log: {every: 500}

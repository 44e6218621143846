# The accuracy of configs/fashion_mnist.yaml in less time: Muon, a narrower net with GELU, and
# scores that average each image with its mirror image. For other small images, add
#   --data.path FOLDER --data.class_names null
recipe: recipes/images
data:
  path: /usr/share/datasets/fashion-mnist
  class_names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  flip: true
model: {width: 24, activation: gelu, mirror: true}
loss: {label_smoothing: 0.1}
optimizer:
  type: Muon
  lr: 0.04
  momentum: 0.9
  weight_decay: 0.1
  ns_dtype: float32  # On most CPUs, bfloat16 would take longer than the net does.
  rest: {type: AdamW, lr: 4e-3, weight_decay: 0}
scheduler: {type: linear, warmup: 3%}
train: {epochs: 4, batch_size: 256, precision: auto}
eval: {every: null, metric: accuracy, goal: max, weights: last}
log: {every: 1ep}

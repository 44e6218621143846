# All of Fashion-MNIST from its IDX files. A tenth of the training images validates.
# The path is that of Debian's package dataset-fashion-mnist.
recipe: recipes/images
data:
  path: /usr/share/datasets/fashion-mnist
  class_names: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  flip: true
loss: {label_smoothing: 0.1}
optimizer: {type: AdamW, lr: 4e-3, weight_decay: 0.1}
scheduler: {type: linear, warmup: 5%}
train: {epochs: 8, batch_size: 128, precision: auto}
eval: {every: 50%, metric: accuracy, goal: max, weights: last}
log: {every: 1ep}

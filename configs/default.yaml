# The quick start: a small convolutional net on the bundled sample of Fashion-MNIST.
# For your own images, add --data.path FOLDER.
recipe: recipes/images
data: {flip: true}
loss: {label_smoothing: 0.1}
optimizer: {type: AdamW, lr: 5e-3, weight_decay: 0.05}
scheduler: {type: cosine, warmup: 10%}
train: {epochs: 8, batch_size: 64}
eval: {metric: accuracy, goal: max}

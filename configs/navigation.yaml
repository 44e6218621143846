# Path integration in a 1 m box, on walks that are simulated as training goes.
# To score a recorded path afterwards: --mode eval --data.path FILE.npz
recipe: recipes/navigation
data: {arena: square, size: 1.0, duration: 10, batches: 1000}
model: {cell: rnn, units: 128, output: position}
loss: {activity: 1e-4}
optimizer: {type: Adam, lr: 5e-4}
scheduler: {type: cosine, warmup: 2%}
train: {epochs: 3, batch_size: 32, clip_grad_norm: 0.1}
eval: {metric: position_error}
analyze: {at_start: true, every: 50%}
log: {every: 1ep}

# Grid cells, from a network that preserves the distances between places on simulated walks.
recipe: recipes/navigation/grid_cells.py
optimizer: {type: Adam, lr: 1e-3}
train: {epochs: 8, batch_size: 64}
eval: {every: 25%, at_start: true, metric: grid_share, goal: max, weights: last}
log: {every: 1ep}

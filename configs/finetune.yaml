# Fine-tune a pretrained timm model on a few hundred photos. It needs the extra `vision`.
#   accelerate launch train.py --config configs/finetune.yaml --data.path FOLDER
recipe: recipes/images
data: {size: 192, crop: 0.4, flip: true}
model: {name: resnet18.a1_in1k, freeze_statistics: true, mirror: true}
loss: {label_smoothing: 0.1}
optimizer:
  type: AdamW
  lr: 1e-2
  weight_decay: 0.05
  paramwise_options:
    bias_decay_mult: 0
    norm_decay_mult: 0
    # To train the head alone: {match: backbone, freeze: true}.
    # For layer-wise decay instead: `rules: []`, `layer_decay: 0.75` and a lower lr.
    rules: [{match: backbone, lr_mult: 0.005}]
scheduler: {type: cosine, warmup: 10%}
train: {epochs: 5, batch_size: 16, num_workers: 2, precision: auto}
eval: {every: 50%, metric: accuracy, goal: max}

# Fine-tune a pretrained timm model on your photos. It needs the extra `vision`.
#   accelerate launch train.py --config configs/finetune.yaml --data.path FOLDER
recipe: recipes/images
data: {size: 224, crop: 0.5, flip: true}
model: {name: resnet18.a1_in1k}
loss: {label_smoothing: 0.1}
optimizer:
  type: AdamW
  lr: 2e-3
  weight_decay: 0.05
  paramwise_options:
    bias_decay_mult: 0
    norm_decay_mult: 0
    # To train the head alone: {match: backbone, freeze: true}.
    # For layer-wise decay instead: `rules: []` and `layer_decay: 0.75`.
    rules: [{match: backbone, lr_mult: 0.1}]
scheduler: {type: cosine, warmup: 10%}
train: {epochs: 6, batch_size: 32, num_workers: 2}
eval: {metric: accuracy, goal: max}

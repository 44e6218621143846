# Fine-tune a pretrained language model. It needs the extra `language`.
#   accelerate launch train.py --config configs/language.yaml --data.path FILE
recipe: recipes/language
model: {name: distilbert/distilgpt2}
data: {tokenizer: "${model.name}", length: 128}
optimizer:
  type: AdamW
  lr: 2e-4
  weight_decay: 0.01
  paramwise_options: {bias_decay_mult: 0, norm_decay_mult: 0}
scheduler: {type: linear, warmup: 10%}
train: {max_steps: 50, batch_size: 4, clip_grad_norm: 1.0, precision: auto}
eval: {at_start: true, metric: perplexity}  # The first row is the untuned model's.
checkpoint: {keep: 1}
log: {every: 10}

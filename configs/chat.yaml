# Tune a chat model with LoRA. It needs the extra `language`.
#   accelerate launch train.py --config configs/chat.yaml --data.path FILE
recipe: recipes/language
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora_rank: 16}
data: {tokenizer: "${model.name}", column: messages, length: 1024}
optimizer: {type: AdamW, lr: 1e-3, weight_decay: 0}
scheduler: {type: linear, warmup: 10%}
train: {max_steps: 60, batch_size: 8, clip_grad_norm: 1.0}
eval: {at_start: true, metric: perplexity}  # The first row is the untuned model's.
checkpoint: {keep: 1, store_frozen: false}  # The run holds the adapters, and not the base.
log: {every: 10}

# DPO: a chat model learns to prefer a plain answer to an evasive one.
output: runs/dpo
objective: dpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: examples/fine-tuning/preferences.jsonl
  sequence_length: 288
training: {epochs: 1, batch_size: 1}
optimizer: {lr: 1e-4, weight_decay: 0}
dpo: {beta: 0.1}

# Supervised fine-tuning: a base model learns to answer, and to stop.
output: runs/sft
objective: sft
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
data:
  train: examples/fine-tuning/chats.jsonl
  validation_share: 0.1
  sequence_length: 256
training: {epochs: 3, batch_size: 1}
optimizer: {lr: 2e-4, warmup_steps: 2, weight_decay: 0}

# LoRA: a chat model learns a manner of answering, and its own weights stay frozen.
output: runs/lora
objective: sft
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: examples/fine-tuning/chats.jsonl
  sequence_length: 256
training: {epochs: 2, batch_size: 1}
optimizer: {lr: 1e-3, warmup_steps: 2, weight_decay: 0}

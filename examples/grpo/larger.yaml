# GRPO on a CPU: a small model learns to name the larger of two numbers. write_prompts.py makes the data.
output: runs/larger
objective: grpo
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, layers: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
data:
  train: larger.jsonl
  validation_share: 0.1
  sequence_length: 72
training: {steps: 12, batch_size: 6, evaluate_every: 4}
optimizer: {lr: 2e-3, schedule: constant, weight_decay: 0}
grpo: {rewards: number, max_new_tokens: 3, temperature: 0.7}

# Continued pretraining: a base model reads this project's documentation.
output: runs/continue
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
data:
  train: "docs/*.md"
  validation: README.md
  sequence_length: 256
training: {steps: 10, batch_size: 2, evaluate_rows: 4}
optimizer: {lr: 1e-4, warmup_steps: 2}

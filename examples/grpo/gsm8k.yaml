# GRPO on one GPU: word problems, rewarded for the right final number and a little for showing some working.
output: runs/gsm8k
objective: grpo
model:
  pretrained: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: {path: "hf:openai/gsm8k", subset: main}
  validation: {path: "hf:openai/gsm8k", subset: main, split: test}
  sequence_length: 4096
training: {epochs: 1, batch_size: 32, evaluate_every: 25}
optimizer: {lr: 2e-6, schedule: constant, warmup_steps: 10, weight_decay: 0}
checkpoint: {every: 100, export: best}
grpo:
  max_new_tokens: 512
  mask_truncated: true
  rewards:
    - number
    - {function: "examples/grpo/rewards.py:shows_working", weight: 0.1}

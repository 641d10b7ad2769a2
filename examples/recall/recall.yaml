# A tiny byte-level model that learns to find a pass key. run.py adds the pattern, and sets each stage's data and length.
output: runs/recall
objective: sft
model:
  architecture:
    model_type: qwen3
    hidden_size: 256
    intermediate_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 128
    max_position_embeddings: 32768
    # Over half the channels turn fast, to tell neighbours apart. The rest, whose wavelength is over 128 tokens, all but
    # stand still, so they match by content alike at any length.
    rope_theta: 200
    rope_scaling:
      {rope_type: yarn, factor: 1.0e+6, original_max_position_embeddings: 128, beta_fast: 1, beta_slow: 1, attention_factor: 1}
    initializer_range: 0.04
data: {train: runs/recall/data/256.jsonl, sequence_length: 256}
training: {steps: 1000, recompute_layers: 0}
optimizer: {betas: [0.9, 0.99], weight_decay: 0.01, schedule: linear, warmup_steps: 10}
checkpoint: {every: 100000, keep: 1}

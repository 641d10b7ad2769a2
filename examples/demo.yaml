# A small byte-level Llama that learns some Python on a laptop. `make demo` points it at the standard library.
output: runs/demo
model:
  tokenizer: bytes
  architecture:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 512
    tie_word_embeddings: true
data:
  train: "src/**/*.py"
  validation_share: 0.03
  sequence_length: 256
training: {steps: 450, batch_size: 8, evaluate_every: 150, evaluate_rows: 64}
optimizer: {lr: 4e-3, schedule: wsd, warmup_steps: 30, decay_steps: 150}
checkpoint: {every: 150}

# Distillation: a small new model learns from a teacher's predictions on this project's documentation.
output: runs/distill
objective: distill
model:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  architecture:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    tie_word_embeddings: true
distill: {teacher: HuggingFaceTB/SmolLM2-135M, temperature: 1.0}
data:
  train: "docs/*.md"
  sequence_length: 256
training: {steps: 15, batch_size: 2}
optimizer: {lr: 3e-3, warmup_steps: 2}

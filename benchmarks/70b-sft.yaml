# Fine-tuning a model of Llama-3-70B's shape on 64 GPUs. One of its ranks can be run on one GPU, on random rows:
#   broadloom rehearse benchmarks/70b-sft.yaml --ranks 64 --steps 1
output: runs/70b-sft
objective: sft
model:
  architecture:
    model_type: llama
    hidden_size: 8192
    num_hidden_layers: 80
    intermediate_size: 28672
    num_attention_heads: 64
    num_key_value_heads: 8
    vocab_size: 128256
    max_position_embeddings: 8192
    tie_word_embeddings: false
data: {train: examples/fine-tuning/chats.jsonl, sequence_length: 4096}
training: {steps: 1000, batch_size: 64, micro_batch_size: 1}
optimizer: {lr: 1e-5}
parallel: {zero: 3}

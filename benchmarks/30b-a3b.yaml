# A model of Qwen3-30B-A3B's shape on 16 GPUs. One of its ranks can be run on one GPU, on random rows:
#   broadloom rehearse benchmarks/30b-a3b.yaml --ranks 16 --steps 3
output: runs/30b-a3b
model:
  architecture:
    model_type: qwen3_moe
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    vocab_size: 151936
    tie_word_embeddings: false
data: {train: README.md, sequence_length: 4096}
training: {steps: 1000, batch_size: 64, micro_batch_size: 4}
parallel: {expert: 8}

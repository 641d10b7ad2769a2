# Turns a dense model into an S2 model by continued training. The weights start as they are, and only the mask changes.
# As written it runs on a laptop. A real conversion needs long documents, a longer window and far more steps.
output: runs/convert-to-s2
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  sparse_attention:
    block: 32
    local_blocks: 4
    stride: 3  # at most the model's 3 KV heads, or part of the past goes unread
    sink_blocks: 1  # pretrained heads lean on a document's first tokens
    dense_layers: [0, 1]
data:
  train: "docs/*.md"
  validation: README.md
  sequence_length: 512
training: {steps: 10, batch_size: 1, evaluate_rows: 2}
optimizer: {lr: 1e-4, warmup_steps: 2}

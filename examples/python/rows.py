"""Trains on rows that are in memory. A `datasets.Dataset` does as well as a list."""

import broadloom

rows = [{"prompt": f"{a} + {b} = ", "completion": str(a + b)} for a in range(20) for b in range(20)]
config = {
    "output": "runs/rows",
    "objective": "sft",
    "model": {
        "architecture": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    },
    "data": {"sequence_length": 64},
    "training": {"steps": 10, "batch_size": 4},
    "optimizer": {"lr": 3e-3},
}

result = broadloom.train(config, train_data=rows[20:], validation_data=rows[:20])
print(f"The validation loss is {result.metrics['validation_loss']:.3f}, and the model is in {result.model_path}.")

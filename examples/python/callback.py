"""Stops a run once its loss is low enough. It is saved at that step, and running this again resumes it."""

import broadloom


def stop_when_good(event: broadloom.Event) -> None:
    if event.metrics["loss"] < 4.5:
        event.stop()


config = {
    "output": "runs/callback",
    "model": {
        "architecture": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    },
    "data": {"train": __file__, "sequence_length": 64},
    "training": {"steps": 100, "batch_size": 2},
    "optimizer": {"lr": 3e-3},
}
result = broadloom.train(config, callbacks=[stop_when_good])
print(f"It stopped after step {result.step}, at a loss of {result.metrics['loss']:.3f}.")

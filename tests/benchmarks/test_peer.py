"""A speed ratio means something only if both sides do the same work."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.runs import train_broadloom, train_transformers, workload_config
from benchmarks.workloads import Workload


def test_the_peer_takes_the_trainer_s_steps(tmp_path):
    workload, text = Workload("tiny", sequence_length=32, batch_size=3, micro_batch_size=2), tmp_path / "text.jsonl"
    text.write_text("".join(json.dumps({"text": f"line {n} " * (1 + n % 5)}) + "\n" for n in range(12)))
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**workload.architecture)).save_pretrained(tmp_path / "model")
    settings = [f"model.pretrained={tmp_path / 'model'}", "model.tokenizer=bytes", f"data.validation={text}"]
    config = workload_config(workload, str(text), 4, [*settings, "optimizer.lr=3e-3", "training.device=cpu"])
    ours, theirs = train_broadloom(config), train_transformers(config)
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-4)
    assert ours["validation_loss"] == pytest.approx(theirs["validation_loss"], rel=1e-4)

"""Runs in the folder of the fixture `small_run`."""

import json
from pathlib import Path

import broadloom

DPO = ["objective=dpo", "data.train=pairs.jsonl", "data.sequence_length=64"]
TEMPLATE = "{{ strftime_now('%Y') }}{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}"


def train(*overrides, output="run"):
    broadloom.train("run.yaml", ["training.steps=2", f"output={output}", *overrides])
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def write_chats(answer="Flax.", **keys):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer, **keys}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns * 2}))
    return ["objective=sft", "data.train=chats.jsonl", "data.sequence_length=128", "training.batch_size=1"]

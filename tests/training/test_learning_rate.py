from types import SimpleNamespace

import pytest
import torch
import transformers

from broadloom.config.schema import OptimizerConfig
from broadloom.training.learning_rate import learning_rate

PEERS = {
    "constant": ("constant_with_warmup", {}),
    "linear": ("polynomial", {"lr_end": 0.1}),
    "cosine": ("cosine_with_min_lr", {"min_lr": 0.1}),
    "wsd": ("warmup_stable_decay", {"num_decay_steps": 8, "min_lr_ratio": 0.1, "decay_type": "linear"}),
}


@pytest.mark.parametrize("schedule", PEERS)
def test_after_the_warm_up_it_is_transformers_schedule(schedule):
    config = OptimizerConfig(lr=1.0, min_lr=0.1, warmup_steps=5, schedule=schedule, decay_steps=8)
    name, settings = PEERS[schedule]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (peer,) = transformers.get_scheduler(name, optimizer, 5, 40, settings).lr_lambdas
    assert [learning_rate(config, step, 40) for step in range(6, 41)] == pytest.approx(list(map(peer, range(5, 40))))


def test_no_step_is_wasted_at_a_rate_of_zero():
    config = OptimizerConfig(lr=1.0, warmup_steps=4)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.5])
    assert learning_rate(OptimizerConfig(lr=1.0), 1, 1) == 1


@pytest.mark.parametrize(("ratio", "steps"), [(0.03, 250), (0.1, 30), (1, 7)])
def test_a_warm_up_given_as_a_share_is_as_long_as_in_transformers(ratio, steps):
    warmup = transformers.TrainingArguments.get_warmup_steps(SimpleNamespace(warmup_steps=min(ratio, 1 - 1e-9)), steps)
    by_share, by_steps = OptimizerConfig(warmup_ratio=ratio), OptimizerConfig(warmup_steps=warmup)
    assert all(learning_rate(by_share, s, steps) == learning_rate(by_steps, s, steps) for s in range(1, steps + 1))

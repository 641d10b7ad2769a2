from dataclasses import replace

import pytest

from broadloom.errors import ConfigError
from broadloom.plan.estimate.graph import uses_graph
from broadloom.plan.estimate.hardware import HARDWARE
from tests.plan.jobs import LLAMA_1B, job_of

H100 = HARDWARE["h100"]
ONE_ROW = ("training.batch_size=1", "training.micro_batch_size=1")


def test_a_graph_is_picked_only_where_launches_bound_the_step_and_memory_allows():
    short, long = (job_of(LLAMA_1B, *ONE_ROW, length=length) for length in (256, 8192))
    assert uses_graph(short, H100)
    assert not uses_graph(long, H100)
    assert not uses_graph(short, replace(H100, memory_gib=22))
    assert not uses_graph(short, H100, has_kernels=False)


def test_the_config_has_the_last_word():
    assert not uses_graph(job_of(LLAMA_1B, *ONE_ROW, "training.cuda_graph=false", length=256), H100)
    assert uses_graph(job_of(LLAMA_1B, *ONE_ROW, "training.cuda_graph=true", length=8192), H100)


@pytest.mark.parametrize(
    ("ranks", "settings", "need"),
    [
        (2, (), "a single rank"),
        (1, ("training.precision=fp8",), "bf16"),
        (1, ("objective=dpo",), "pretrain or sft"),
        (1, ("model.lora={dropout: 0.1}",), "without dropout"),
        (1, ("optimizer.offload=true",), "offload"),
    ],
)
def test_what_cant_be_replayed_is_refused_and_never_picked(ranks, settings, need):
    assert not uses_graph(job_of(LLAMA_1B, *ONE_ROW, *settings, ranks=ranks, length=256), H100)
    with pytest.raises(ConfigError, match=need):
        uses_graph(job_of(LLAMA_1B, *ONE_ROW, *settings, "training.cuda_graph=true", ranks=ranks, length=256), H100)

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import broadloom
from broadloom.errors import BroadloomError
from broadloom.plan.choice import fastest_fit, fits, out_of_memory_advice, remedies
from broadloom.plan.estimate.hardware import GIB, HARDWARE, hardware_of, named_hardware
from broadloom.plan.estimate.memory import peak_memory
from broadloom.plan.estimate.timing import time_step
from broadloom.plan.job import Choice
from broadloom.training.rehearsal import rehearse
from broadloom.training.startup.work import with_earlier_choices
from broadloom.training.trainer import Trainer
from tests.commands import write_small_run
from tests.plan.jobs import LLAMA_1B, LLAMA_8B, job_of

H100 = "NVIDIA H100 80GB HBM3"


def chosen(gib, *overrides, architecture=LLAMA_1B):
    job = job_of(architecture, "training.batch_size=16", *overrides)
    return fastest_fit(job, hardware_of(H100, int(gib * GIB))).choice


def test_the_configs_own_values_stand_even_if_they_dont_fit():
    keys = ["training.micro_batch_size=16", "training.recompute_layers=all", "training.recompute_activations=false"]
    assert chosen(8, *keys, "training.offload_inputs=false") == Choice(16, 16, False)


def test_less_memory_shrinks_the_micro_batch_then_recomputes_cheap_things_then_layers():
    sizes = [chosen(gib, "training.recompute_activations=false").micro_batch_size for gib in (80, 29)]
    assert sizes[0] > sizes[1]
    one_row = "training.micro_batch_size=1"
    assert chosen(29, one_row) == Choice(1, 0, False)
    assert chosen(26.7, one_row) == Choice(1, 0, True)
    assert 0 < chosen(25, one_row).recompute_layers < 16
    assert chosen(10) == Choice(1, 16, True, offload_inputs=True)


def test_long_rows_send_inputs_to_the_host_and_then_take_slices():
    long = ["training.batch_size=1", "data.sequence_length=65536", "model.lora={rank: 16}"]
    assert [chosen(gib, *long, architecture=LLAMA_8B)[3:5] for gib in (60, 35, 26)] == [(0, 0), (1, 0), (1, 1)]


def test_spare_memory_keeps_blocks_gathered_only_where_the_link_bounds_the_step():
    sizes = "training.batch_size=64", "parallel.reduce_precision=bf16"
    short, long = (job_of(LLAMA_8B, *sizes, ranks=64, length=length) for length in (2048, 8192))
    slow = replace(HARDWARE["h100"], network_gbs=15)
    roomy, tight = (fastest_fit(short, replace(slow, memory_gib=gib)) for gib in (80, 22))
    assert roomy.keep_gathered > tight.keep_gathered > 0 and fits(tight, replace(slow, memory_gib=22))
    assert time_step(roomy, slow).seconds < 0.8 * time_step(short, slow).seconds
    assert fastest_fit(long, HARDWARE["h100"]).keep_gathered == 0


def test_a_run_of_an_older_release_keeps_its_choices():
    job = replace(job_of(LLAMA_1B, ranks=2), keep_gathered=3)
    grid = {"pipeline": 1, "data": 2, "context": 1, "tensor": 1, "shards": 2}
    choices = {"micro_batch_size": 2, "recompute_layers": 5, "recompute_activations": True}
    saved = {"choices": choices, "chosen_for": [grid, {"zero": 3}, dict.fromkeys([*choices, "device"]), "bf16"]}
    assert with_earlier_choices(job, saved).choice == Choice(2, 5, True)
    assert with_earlier_choices(job_of(LLAMA_1B, "training.keep_gathered=1", ranks=2), saved).recompute_layers == 0


@pytest.mark.parametrize("gib", [25, 28, 34, 50])
def test_no_setting_that_fits_is_faster_than_the_choice(gib):
    job, hardware = job_of(LLAMA_1B, "training.batch_size=4"), hardware_of(H100, gib * GIB)
    every = [Choice(size, layers, cheap) for size in (1, 2, 4) for layers in range(17) for cheap in (False, True)]
    jobs = {choice: replace(job, **choice._asdict()) for choice in every}
    seconds = {choice: time_step(job, hardware).seconds for choice, job in jobs.items() if fits(job, hardware)}
    assert seconds[chosen(gib, "training.batch_size=4")] <= 1.02 * min(seconds.values())


@pytest.mark.parametrize(
    ("architecture", "ranks", "overrides", "named"),
    [
        (LLAMA_1B, 1, [], "training.micro_batch_size="),
        (LLAMA_8B, 1, [], "optimizer.offload=true"),
        (LLAMA_8B, 3, ["parallel.zero=1"], "parallel.zero=3"),
    ],
)
def test_the_settings_named_after_running_out_of_memory_do_fit(architecture, ranks, overrides, named):
    overrides = ["training.batch_size=48", "training.micro_batch_size=16", *overrides]
    job = job_of(architecture, *overrides, ranks=ranks)
    advice = out_of_memory_advice(replace(job, **Choice(16, 0, False)._asdict()), hardware_of(H100, 80 * GIB))
    settings = re.findall(r"\S+=\S+", advice.partition("This would fit")[2])
    assert named in " ".join(settings)
    assert peak_memory(job_of(architecture, *overrides, *settings, ranks=ranks)) < 78 * GIB < peak_memory(job)


def test_lora_that_does_not_fit_is_told_to_quantise():
    job = job_of(LLAMA_8B, "training.batch_size=1", "model.lora={rank: 16}")
    advice = remedies(job, named_hardware("RTX 3060"))
    assert "model.quantize=nf4" in advice and "model.lora" not in advice


def test_a_run_that_should_have_fitted_is_told_to_use_less():
    job = job_of(LLAMA_1B, "training.batch_size=16")
    advice = out_of_memory_advice(replace(job, **Choice(4, 0, False)._asdict()), hardware_of(H100, 80 * GIB))
    assert re.search(r"another process.*training.micro_batch_size=2$", advice)


@pytest.mark.parametrize(
    "command", [broadloom.train, lambda file: rehearse(broadloom.load_config(file), ranks=2)], ids=["train", "rehearse"]
)
def test_running_out_of_memory_turns_into_advice(tmp_path, monkeypatch, command):
    write_small_run(tmp_path)
    monkeypatch.chdir(tmp_path)
    failure = patch.object(Trainer, "step", side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    with failure, pytest.raises(BroadloomError, match=r"out of memory.\nWith training.micro_batch_size=\d+"):
        command("run.yaml")

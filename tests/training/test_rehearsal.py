import json
from unittest.mock import patch

import pytest

from broadloom.comm.group import Group
from broadloom.comm.link import emulated_link
from broadloom.config import load_config
from broadloom.plan.schedule.actions import ALL_TO_ALLS
from broadloom.training.rehearsal import rehearsal_trainer, rehearse
from broadloom.training.startup import setup
from tests.commands import run, write_small_run
from tests.training.harness import MIXTURE

ARCHITECTURE = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "tie_word_embeddings": False,
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def config(*overrides):
    settings = {
        "output": "never-written",
        "model": {"architecture": ARCHITECTURE},
        "data": {"train": "never-read.jsonl", "sequence_length": 16},
        "training": {"steps": 1, "batch_size": 8, "micro_batch_size": 1, "device": "cpu"},
    }
    return load_config(settings, overrides)


def test_a_zero_3_step_sends_what_its_gathers_and_reduces_hold():
    weights = 2 * 320 * 64 + 4 * (3 * 64 * 64 + 3 * 64 * 128)
    result = rehearse(config(), ranks=8, rank=5, link_gbs=1.0, steps=1)
    trips = result.link_bytes / (4 * weights * 7 / 8)
    gathered_again = 3 * 64 * 64 + 3 * 64 * 128  # the first block; the other three are still in their slots
    assert trips == pytest.approx(2 + gathered_again / weights, rel=0.02)
    assert result.step_seconds > result.link_bytes / 1e9
    assert result.tokens_per_s == pytest.approx(8 * 16 / result.step_seconds)


def test_a_kept_block_is_gathered_once_a_step():
    deep = "model.architecture.num_hidden_layers=7", "training.batch_size=16"
    plain, kept = (rehearse(config(*deep, f"training.keep_gathered={n}"), 8, steps=1).link_bytes for n in (0, 2))
    # Of the 7 + 4 gathers of the first wave and the 4 + 4 of the second, 7 + 2 and 2 + 2 are left.
    assert (plain - kept) / (4 * (3 * 64 * 64 + 3 * 64 * 128) * 7 / 8) == pytest.approx(6, rel=0.02)


def test_each_all_to_all_of_the_schedule_takes_a_token_to_a_rank_once():
    mixture = MIXTURE | {"num_experts_per_tok": 8, "num_hidden_layers": 2}
    settings = config("parallel.expert=4", *(f"model.architecture.{key}={value}" for key, value in mixture.items()))
    spy = patch.object(Group, "start_exchange", autospec=True, side_effect=Group.start_exchange)
    with emulated_link(8, latency=0), spy as exchange:
        trainer, task = rehearsal_trainer(settings, steps=1)
        trainer.step(task, 1, 1e-3)
    sent = [counts for _, _, rows, counts, _ in (call.args for call in exchange.mock_calls) if rows.shape[1] == 64]
    assert sent == [[16] * 4] * sum(action.kind in ALL_TO_ALLS for action in trainer.job.schedule.actions[0])
    assert len(sent) == 2 * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rank", "overrides"),
    [
        (0, ["parallel.pipeline=2", "parallel.stages_per_rank=2", "model.architecture.tie_word_embeddings=true"]),
        (3, ["parallel.pipeline=4"]),
        (7, ["parallel.pipeline=2", "parallel.tensor=2", "parallel.context=2"]),
        (2, ["objective=dpo", "parallel.shard_ranks=2", "parallel.zero=2"]),
        (5, ["parallel.expert=4", *(f"model.architecture.{key}={value}" for key, value in MIXTURE.items())]),
    ],
)
def test_any_rank_of_any_layout_stays_finite(rank, overrides, device, caplog):
    result = rehearse(config(*overrides, f"training.device={device}"), ranks=8, rank=rank, steps=1)
    assert result.rank == rank and result.link_bytes > 0
    assert "finite" not in caplog.text


@pytest.mark.parametrize(("shard_ranks", "warned"), [(2, True), (1, False)])
def test_sharded_fp8_weights_are_warned_of(shard_ranks, warned, caplog, monkeypatch):
    monkeypatch.setattr(setup, "has_float8", lambda device: True)
    small = "model.architecture.num_hidden_layers=1", "training.batch_size=2"
    rehearse(config(*small, "training.precision=fp8", f"parallel.shard_ranks={shard_ranks}"), ranks=2, steps=1)
    assert ("ran on zeros" in caplog.text) == warned


@pytest.mark.slow
def test_the_command_reports_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_small_run(tmp_path)
    before = set(tmp_path.rglob("*"))
    command = ("rehearse", "run.yaml", "training.device=cpu", "--ranks", 4, "--steps", 1)
    result = json.loads(run(*command, "--json").stdout)
    assert result["grid"]["data"] == 4 and result["step_seconds"] > 0 and result["memory_allocated"] > 0
    assert "exposed communication" in run(*command).stdout
    assert "has no rank 4" in run(*command, "--rank", 4, status=1).stderr
    assert set(tmp_path.rglob("*")) == before

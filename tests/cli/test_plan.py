import json
from dataclasses import asdict

import pytest
import yaml

from broadloom.doctor.examination import Findings, Rank
from broadloom.plan.estimate import measured
from tests.commands import run

pytestmark = pytest.mark.slow

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CONFIG = {
    "output": "unused",
    "model": {"architecture": LLAMA_8B},
    "data": {"train": "absent.jsonl", "sequence_length": 2048},
    "training": {"steps": 1000, "batch_size": 16},
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(CONFIG))
    return tmp_path / "run.yaml"


def test_the_json_adds_up(config):
    rates = ["--price", 2, "--watts", 500, "--overhead", 1.2, "--co2-per-kwh", 0.25]
    plan = json.loads(run("plan", config, "parallel.pipeline=2", "--ranks", 8, "--json", *rates).stdout)
    seconds, *parts = plan["step"].values()
    assert plan["fits"] and plan["peak_memory"] == max(sum(rank.values()) for rank in plan["memory"])
    assert sum(parts) == pytest.approx(seconds)
    assert plan["tokens_per_s"] == pytest.approx(16 * 2048 / seconds)
    hours = 8 * 1000 * seconds / 3600
    bill = [plan["run"][key] for key in ("gpu_hours", "dollars", "energy_kwh", "co2_kg")]
    assert bill == pytest.approx([hours, 2 * hours, 0.6 * hours, 0.15 * hours])
    assert {bar["rank"] for bar in plan["timeline"]["bars"]} == {0, 1}


def test_the_datas_documents_and_prompts_shorten_the_step_and_leave_its_memory(config, tmp_path):
    (tmp_path / "chats.jsonl").write_text((json.dumps({"prompt": "p" * 300, "completion": "c" * 99}) + "\n") * 160)
    keys = "objective=sft", f"data.train={tmp_path / 'chats.jsonl'}", "training={epochs: 1, steps: null}"
    given = "plan", config, *keys, "training.micro_batch_size=2", "--ranks", 8, "--json"
    full, real = (json.loads(run(*given, *flag).stdout) for flag in ([], ["--read-data"]))
    assert real["sample"]["scored"] == pytest.approx(5 * 100 / 2048, rel=0.02)
    assert real["sample"]["documents"] == pytest.approx([400] * 16, abs=1)
    assert (full["run"], real["run"]["tokens"]) == (None, pytest.approx(160 * 400, rel=0.01))
    assert real["step"]["compute"] < 0.95 * full["step"]["compute"] and real["memory"] == full["memory"]


def test_a_job_that_does_not_fit_is_shown_with_what_would(config):
    text = " ".join(run("plan", config, "--gpu", "A100").stdout.split())
    assert "It doesn't fit" in text and "optimizer.offload=true" in text and "not measured" in text


def test_the_lines_that_a_search_prints_give_the_layout_it_promised(config):
    hardware = ["--ranks", 4, "--node-size", 2, "--network-gbs", 5]
    found = json.loads(run("plan", config, *hardware, "--search", "--json").stdout)
    lines = yaml.safe_load(
        run("plan", config, *hardware, "--search").stdout.partition("# The best")[2].partition("\n")[2]
    )
    config.write_text(yaml.safe_dump(CONFIG | lines | {"training": CONFIG["training"] | lines["training"]}))
    job = run("plan", config, *hardware, "--json")
    assert json.loads(job.stdout)["step"] == found["step"] == found["layouts"][0]["step"]
    assert found["grid"]["pipeline"] > 1 and not job.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--gpu", "v100"], 1, "knows h100, h200, a100"),
        (["--gpu", "a100", "training.precision=fp8"], 1, "the A100 has no FP8"),
        (["--ranks", 6, "parallel.tensor=3"], 1, "parallel.tensor=2"),
        (["--search", "--memory-gib", 8], 1, "No layout of this model fits"),
        (["--network-gbs", 0], 2, "above zero"),
        (["--price", "nan"], 2, "zero or a number"),
    ],
)
def test_a_mistake_gets_one_message(config, arguments, status, message):
    assert message in run("plan", config, *arguments, status=status).stderr


def test_doctors_measurements_take_the_place_of_the_tables(config):
    def plan(speed):
        rates = {"matmul_tflops": speed * measured.H100_MATMUL_TFLOPS, "memory_gbs": speed * measured.H100_MEMORY_GBS}
        rates["host_passes"] = speed * measured.H100_HOST_PASSES
        ranks = [Rank(f"node {n}", "NVIDIA H100", 70.0, {}, [], rates | {"network_gbs": 9 + n}) for n in (1, 0, 2)]
        file.write_text(json.dumps(asdict(Findings(ranks, {}, {}, [], []))))
        return json.loads(run("plan", *small, "--measured", file).stdout)

    file, small = config.with_name("machine.json"), [config, "model.architecture.num_hidden_layers=2", "--json"]
    table, halved = json.loads(run("plan", *small).stdout), plan(0.5)
    assert halved["tokens_per_s"] == pytest.approx(table["tokens_per_s"] / 2, rel=0.02)
    assert [halved["hardware"][key] for key in ("memory_gib", "network_gbs", "node_size")] == [70, 9, 1]
    assert halved["hardware"]["host_speed"] == 0.5
    file.write_text(json.dumps(table))
    assert "isn't what `doctor --json` prints" in run("plan", *small, "--measured", file, status=1).stderr

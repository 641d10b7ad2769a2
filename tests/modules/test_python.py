"""`broadloom.train` with a model, a loss, callbacks and rows of the user's own, against a plain PyTorch loop."""

import copy
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, load_model
from torch import nn

import broadloom
from broadloom import BroadloomError
from broadloom.config import load_config
from broadloom.data import IGNORED, prepare_data
from broadloom.text import load_tokenizer
from tests.families import tiny_model
from tests.modules.oracle import lively, plain_steps, token_losses
from tests.ranks import run_ranks
from tests.training.harness import assert_same_tensors

pytestmark = pytest.mark.slow

ROWS = [{"text": f"{number} threads, and {number % 5} knots. " * (1 + number % 2)} for number in range(30)]
SMOOTHED = partial(F.cross_entropy, label_smoothing=0.1)


class Gated(nn.Module):
    """A user's own module, with a weight of no dimensions and a buffer."""

    def __init__(self, inner, width):
        super().__init__()
        self.inner, self.gate, self.gain = inner, nn.Linear(width, width), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("offset", torch.randn(width))

    def forward(self, x):
        return self.gain * self.inner(x) * torch.sigmoid(self.gate(x) + self.offset)


def own_model(seed=0):
    model = lively(tiny_model("llama", seed))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model.model.layers[1].mlp = Gated(model.model.layers[1].mlp, model.config.hidden_size)
        model.model.norm = Gated(model.model.norm, model.config.hidden_size)
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    return model


def settings(folder, **sections):
    return {
        "output": folder / "run",
        "data": {"sequence_length": 24},
        "training": {"steps": 4, "batch_size": 3, "micro_batch_size": 2, "device": "cpu"},
        "optimizer": {"lr": 1e-2, "eps": 1e-3, "schedule": "constant"},
    } | sections


def smoothed(logits, labels):
    return SMOOTHED(logits, labels, reduction="none")


def documents(rows, start, stop):
    read = rows.read(start, stop)
    starts = (read.positions.ravel() == 0).nonzero()[0][1:]
    parts = (torch.from_numpy(array.ravel()).tensor_split(starts.tolist()) for array in (read.tokens, read.labels))
    return [(tokens, labels) for tokens, labels in zip(*parts, strict=True) if (labels != IGNORED).any()]


def plain_loop(folder, model, loss=F.cross_entropy):
    """Trains the model in place on the same rows, and returns each step's loss and the validation rows."""
    config = load_config(settings(folder, model={"architecture": {"vocab_size": 259}}))
    data = prepare_data(config, load_tokenizer(config.model), train_data=ROWS, validation_data=ROWS[:4])
    batches = [documents(data.train, 3 * step, 3 * step + 3) for step in range(4)]
    (held_out,) = data.validation.values()
    losses = [loss for loss, _ in plain_steps(model, batches, config.optimizer, loss)]
    return losses, documents(held_out, 0, held_out.length)


def assert_exported(result, model):
    assert_same_tensors(load_file(result.model_path / "model.safetensors"), model.state_dict())


def test_a_module_a_loss_a_callback_and_rows_of_ones_own_match_a_plain_loop(tmp_path):
    model, events = own_model(), []
    plain = copy.deepcopy(model)
    losses, held_out = plain_loop(tmp_path, plain, SMOOTHED)

    def watch(event):
        events.append((event.step, event.metrics["loss"]))
        if event.step == 2:
            event.stop()

    parts = {"objective": broadloom.token_objective(smoothed), "callbacks": [watch], "validation_data": ROWS[:4]}
    train = partial(broadloom.train, settings(tmp_path), model=model, **parts)
    stopped = train(train_data=ROWS)
    assert (stopped.step, stopped.model_path, stopped.metrics["loss"]) == (2, None, events[-1][1])

    from datasets import Dataset

    result = train(train_data=Dataset.from_list(ROWS))
    assert events == [(step, pytest.approx(loss, rel=1e-5)) for step, loss in enumerate(losses, 1)]
    assert_exported(result, plain)
    assert result.metrics["validation_loss"] == pytest.approx(
        token_losses(plain, held_out, SMOOTHED).mean().item(), 1e-5
    )
    assert train(train_data=ROWS) == result
    torch.testing.assert_close(model.state_dict(), own_model().state_dict(), rtol=0, atol=0)


def train_on_ranks(folder, parallel):
    def stop_from_the_second_rank(event):
        if torch.distributed.get_rank() == 1 and event.step == 1:
            event.stop()

    parts = {"model": own_model(), "train_data": ROWS, "callbacks": [stop_from_the_second_rank]}
    return [broadloom.train(settings(folder, parallel=layout), **parts) for layout in parallel]


def test_any_rank_may_stop_the_run_and_another_layout_resumes_it(tmp_path):
    first, second = run_ranks(train_on_ranks, 2, tmp_path, [{"zero": 3}, {"pipeline": 2}])
    assert first == second and [result.step for result in first] == [1, 4]
    plain_loop(tmp_path, plain := own_model())
    assert_exported(first[1], plain)


def test_resuming_with_other_parts_is_refused(tmp_path):
    parts = {"model": own_model(), "train_data": ROWS, "callbacks": [lambda event: event.stop()]}
    broadloom.train(settings(tmp_path), **parts)
    for change, message in [
        ({"model": own_model(seed=1)}, "model=: this is another model"),
        ({"train_data": ROWS[1:]}, "the training rows aren't the same"),
        ({"objective": broadloom.token_objective(smoothed)}, "objective=: this is another loss"),
    ]:
        with pytest.raises(BroadloomError, match=message):
            broadloom.train(settings(tmp_path), **parts | change)


def test_a_loss_of_ones_own_works_on_native_layers(tmp_path):
    plain = lively(tiny_model("qwen3"))
    plain.save_pretrained(tmp_path / "base")
    config = settings(
        tmp_path, model={"pretrained": tmp_path / "base", "tokenizer": "bytes", "implementation": "native"}
    )
    result = broadloom.train(config, objective=broadloom.token_objective(smoothed), train_data=ROWS)
    plain_loop(tmp_path, plain, SMOOTHED)
    assert_exported(result, plain)


@pytest.mark.parametrize("name", ["own_model", "own_loss", "callback", "rows"])
def test_an_example_learns(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(Path(__file__).parents[2] / f"examples/python/{name}.py"))
    result = names["result"]
    assert result.metrics["loss"] < 5  # guessing gives 5.56
    assert (result.model_path is None) == (name == "callback")
    if name == "own_model":
        load_model(names["model"], result.model_path / "model.safetensors")
        text = torch.tensor([list(b"import broadloom")])
        assert names["model"](text, labels=text).loss < 5


class Leaky(nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return x


def with_mlp(module):
    model = tiny_model("llama")
    model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, module)
    return model


@pytest.mark.parametrize(
    ("parts", "overrides", "message"),
    [
        (lambda: {"model": with_mlp(Leaky())}, [], "isn't causal"),
        (lambda: {"model": with_mlp(Counting())}, [], r"changes the buffer model\.layers\.0\.mlp\.1\.calls"),
        (lambda: {"model": nn.Linear(2, 2)}, [], "takes a causal model of transformers, not a Linear"),
        (lambda: {"model": tiny_model("llama", vocab_size=100, pad_token_id=0)}, [], "resize_token_embeddings"),
        (lambda: {"model": None}, [], "give model.pretrained"),
        (lambda: {"objective": smoothed}, [], "token_objective"),
        (lambda: {"objective": broadloom.token_objective(F.cross_entropy)}, [], "a loss for each token"),
        (lambda: {"objective": broadloom.token_objective(smoothed)}, ["objective=dpo"], "has a loss of its own"),
        (lambda: {"callbacks": print}, [], "a list of functions"),
    ],
)
def test_a_part_that_cannot_work_is_refused_by_name(tmp_path, parts, overrides, message):
    with pytest.raises(BroadloomError, match=message):
        broadloom.train(settings(tmp_path), overrides, **{"model": tiny_model("llama"), "train_data": ROWS} | parts())

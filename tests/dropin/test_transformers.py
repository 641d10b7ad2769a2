"""transformers' models end with a plain loop's weights, in the user's loop and under `Trainer`."""

import copy
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import broadloom
from broadloom.dropin.runtime import Runtime
from tests.dropin.loops import VOCABULARY, assert_same_weights, compare, tokens
from tests.ranks import run_ranks

SHAPES = {
    "llama": {"intermediate_size": 28, "num_key_value_heads": 1},
    "gpt2": {"n_positions": 8, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def build(family="llama", recompute=False):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": VOCABULARY}
    config = AutoConfig.for_model(family, **sizes, **SHAPES[family], use_cache=False, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config)
    if recompute:
        model.gradient_checkpointing_enable()
    return model


def with_lora():
    import peft

    return peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def predict(model, batch, step, rank):
    model(input_ids=batch, labels=batch).loss.backward()


def in_the_users_loop(device):
    for family in SHAPES:
        compare(partial(build, family), predict, device=device)
    compare(partial(build, recompute=True), predict, device=device)
    compare(with_lora, predict, device=device)


def generate():
    torch.manual_seed(0)
    plain = build("llama").eval()
    prompt, options = tokens(0, dist.get_rank()), {"max_new_tokens": 4, "min_new_tokens": 4, "use_cache": True}
    sharded = broadloom.shard(copy.deepcopy(plain))
    assert torch.equal(sharded.generate(prompt, **options), plain.generate(prompt, **options))


def compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def predict_compiled(model, batch, step, rank):
        for layer in model.model.layers if hasattr(model, "no_sync") and step == 0 else ():
            layer.compile(backend=backend)
        predict(model, batch, step, rank)

    compare(partial(build, "llama"), predict_compiled)
    assert len(graphs) == 1
    compare(build, lambda model, *rest: predict(torch.compile(model, backend="eager"), *rest), steps=2)


def from_meta(folder):
    for family in SHAPES:
        torch.manual_seed(0)
        plain = build(family)
        if dist.get_rank() == 0:
            plain.save_pretrained(folder / family, max_shard_size=5000)
        dist.barrier()
        with torch.device("meta"):
            loaded, fresh = build(family), build(family)
        broadloom.shard(loaded, weights=folder / family)
        assert_same_weights(loaded, plain)
        torch.testing.assert_close(loaded(tokens(0, 0)).logits, plain(tokens(0, 0)).logits)
        for name, weight in broadloom.full_state_dict(broadloom.shard(fresh)).items():
            expected = plain.get_parameter(name)
            torch.testing.assert_close(
                (weight.mean(), weight.std()), (expected.mean(), expected.std()), rtol=0, atol=0.006
            )


def everything_on_two_ranks(folder):
    """One set of ranks serves them all, because each must import transformers."""
    in_the_users_loop("cpu")
    generate()
    from_meta(folder)
    compiled()


def test_llama_and_gpt2(tmp_path):
    run_ranks(everything_on_two_ranks, 2, tmp_path)


@pytest.mark.gpu
def test_llama_and_gpt2_on_nccl():
    run_ranks(in_the_users_loop, 2, "cuda", device="cuda")


def train(kind, folder, ranks, make=build, resume=None):
    rows = [{"input_ids": row, "labels": row} for step in range(16) for row in tokens(step, 0)]
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4 // ranks,
        gradient_accumulation_steps=2,
        max_steps=4,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        max_grad_norm=0.3,
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        use_cpu=True,
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    trainer = kind(model=make(), args=arguments, train_dataset=rows, eval_dataset=rows[:16])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(str(folder / "final"))
    return trainer


def figures(trainer):
    return [entry[key] for entry in trainer.state.log_history for key in ("loss", "grad_norm") if key in entry]


def train_sharded(folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1")
    trainer = train(broadloom.ShardedTrainer, folder / "sharded", ranks)
    assert Runtime.of(trainer.model_wrapped).ranks.shards.size == ranks
    train(broadloom.ShardedTrainer, folder / "sharded-lora", ranks, with_lora)
    with pytest.raises(broadloom.BroadloomError, match="ShardedTrainer"):
        train(Trainer, folder / "refused", ranks, lambda: broadloom.shard(build("llama")))
    return figures(trainer)


def train_alone(folder):
    train(broadloom.ShardedTrainer, folder / "resumed", 1, resume=str(folder / "sharded" / "checkpoint-2"))
    train(Trainer, folder / "plain-lora", 1, with_lora)
    return figures(train(Trainer, folder / "plain", 1))


def test_a_trainer_run_matches_a_plain_one_and_resumes_on_other_ranks(tmp_path):
    sharded = run_ranks(train_sharded, 2, tmp_path)[0]
    assert sharded == pytest.approx(run_ranks(train_alone, 1, tmp_path)[0], rel=1e-3)
    for ours, theirs in [("sharded", "plain"), ("resumed", "plain"), ("sharded-lora", "plain-lora")]:
        found, expected = (load_file(*(tmp_path / name / "final").glob("*.safetensors")) for name in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)

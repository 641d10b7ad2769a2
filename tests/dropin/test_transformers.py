"""transformers' models end with a plain loop's weights, in the user's loop and under `Trainer`."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

import broadloom
from broadloom.dropin.runtime import Runtime
from tests.dropin import trainers
from tests.dropin.loops import VOCABULARY, assert_same_weights, compare, tokens
from tests.families import FAMILIES, tiny_model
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
    prompt, options = tokens(0, dist.get_rank()), {"min_new_tokens": 2, "max_new_tokens": 2 + 3 * dist.get_rank()}
    sharded = broadloom.shard(copy.deepcopy(plain))
    assert torch.equal(*(model.generate(prompt, use_cache=True, **options) for model in (sharded, plain)))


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


def merge_an_adapter():
    torch.manual_seed(0)
    plain = with_lora()
    sharded = broadloom.shard(copy.deepcopy(plain), zero=2)
    with broadloom.whole_weights(sharded):
        sharded.merge_adapter()
        torch.testing.assert_close(sharded(tokens(0, 0)).logits, plain(tokens(0, 0)).logits)
    torch.testing.assert_close(sharded(tokens(0, 0)).logits, plain(tokens(0, 0)).logits)


def train_four_steps(folder, make, kind, resume=None):
    torch.manual_seed(0)
    changes = {"gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2, "eval_strategy": "steps"}
    return trainers.train(kind, folder, make(), resume, eval_steps=2, **changes)


def with_trainers(folder):
    trainer = train_four_steps(folder / "sharded", build, broadloom.ShardedTrainer)
    assert Runtime.of(trainer.model_wrapped).ranks.shards.size == 2
    train_four_steps(folder / "sharded-lora", with_lora, broadloom.ShardedTrainer)
    trainers.refuse_the_plain_trainer(folder / "refused")
    trainers.load_the_best_model(folder / "best")
    for family in ("mixtral", "qwen2_5_vl"):
        trainers.load_from_meta_and_resume(family, folder / family)
    return trainers.figures(trainer)


def with_trl(folder):
    for name in trainers.TRL_TRAINERS:
        trainers.match_trl(name, folder / name)
    trainers.match_trl("DPO", folder / "DPO-lora", lora=True)


def everything_on_two_ranks(folder):
    """One set of ranks serves them all, because each must import transformers."""
    in_the_users_loop("cpu")
    generate()
    merge_an_adapter()
    from_meta(folder)
    compiled()
    trainers.pose_as_torchrun()
    with_trl(folder)
    return with_trainers(folder)


@pytest.mark.slow
def test_loops_and_trainers_match_plain_ones_on_two_ranks_and_resume_on_one(tmp_path):
    found = run_ranks(everything_on_two_ranks, 2, tmp_path)[0]
    assert found == pytest.approx(trainers.figures(train_four_steps(tmp_path / "plain", build, Trainer)), rel=1e-3)
    train_four_steps(tmp_path / "plain-lora", with_lora, Trainer)
    for suffix, make in (("", build), ("-lora", with_lora)):
        sharded, resumed, plain = (tmp_path / f"{name}{suffix}" for name in ("sharded", "resumed", "plain"))
        train_four_steps(resumed, make, broadloom.ShardedTrainer, sharded / "checkpoint-2")
        for ours in (sharded, resumed):
            found, expected = (trainers.weights_in(folder / "final") for folder in (ours, plain))
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.gpu
def test_llama_and_gpt2_on_nccl():
    run_ranks(in_the_users_loop, 2, "cuda", device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl_moe"])  # whose experts are transposed by their shape
def test_a_family_loads_from_the_meta_device_and_resumes_exactly(family, tmp_path):
    trainers.load_from_meta_and_resume(family, tmp_path)


def test_a_head_of_its_own_is_not_dropped_for_a_tie(tmp_path):
    tiny_model("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(broadloom.BroadloomError, match="tie_word_embeddings=False"):
        broadloom.shard(tiny_model("llama", tie_word_embeddings=True), weights=tmp_path)

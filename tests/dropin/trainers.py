"""Runs of transformers' and TRL's trainers, each plain and sharded. They work alone, and on every rank of a group."""

import copy
import gc
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import broadloom
from tests.dropin.loops import tokens
from tests.families import auto_class, tiny_model

ROWS = [{"input_ids": row, "labels": row} for step in range(16) for row in tokens(step, 0)]
ARGUMENTS = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.3, "logging_steps": 1}
ARGUMENTS |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
TRL_TRAINERS = ("SFT", "DPO", "KTO", "Reward", "GRPO")


def pose_as_torchrun():
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1")


def wait_for_rank_zero():
    if dist.is_initialized():
        dist.barrier()


def run(trainer, **options):
    """Trainer collects garbage, which takes longer than these runs do unless the imported modules are left out."""
    gc.freeze()
    trainer.train(**options)


def train(kind, folder, model, resume=None, shard=None, **changes):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    arguments = ARGUMENTS | {"per_device_train_batch_size": 4 // ranks, "max_steps": 2, "save_steps": 1} | changes
    options = {"shard": shard} if shard else {}
    trainer = kind(model, TrainingArguments(folder, **arguments), train_dataset=ROWS, eval_dataset=ROWS[:8], **options)
    run(trainer, resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(folder / "final"))
    wait_for_rank_zero()
    return trainer


def weights_in(folder):
    return load_file(*folder.glob("*.safetensors"))


def figures(trainer, keys=("loss", "grad_norm")):
    return [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]


def load_from_meta_and_resume(family, folder):
    plain = tiny_model(family)
    plain.save_pretrained(folder / "start")
    wait_for_rank_zero()

    def on_meta():
        with torch.device("meta"):
            return auto_class(plain.config).from_config(copy.deepcopy(plain.config))

    loaded = broadloom.shard(on_meta(), weights=folder / "start", device="cpu")
    torch.testing.assert_close(
        loaded(tokens(0, 0), use_cache=False).logits, plain(tokens(0, 0), use_cache=False).logits
    )
    state = broadloom.full_state_dict(loaded)
    torch.testing.assert_close(state, plain.state_dict() if state else {}, rtol=0, atol=0)

    train(broadloom.ShardedTrainer, folder / "unbroken", loaded)
    resume, shard = folder / "unbroken/checkpoint-1", {"weights": folder / "start"}
    train(broadloom.ShardedTrainer, folder / "resumed", on_meta(), resume, shard, save_strategy="no")
    start, unbroken, resumed = (weights_in(folder / name) for name in ("start", "unbroken/final", "resumed/final"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert {name: tensor.shape for name, tensor in resumed.items()} == {name: t.shape for name, t in start.items()}
    assert sum(not torch.equal(resumed[name], start[name]) for name in start) > 10


def load_the_best_model(folder):
    """The loss falls, so with the highest taken for the best, that is the first step's."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    train(broadloom.ShardedTrainer, folder, tiny_model("mixtral"), eval_strategy="steps", eval_steps=1, **best)
    torch.testing.assert_close(weights_in(folder / "final"), weights_in(folder / "checkpoint-1"), rtol=0, atol=0)


def refuse_the_plain_trainer(folder):
    with pytest.raises(broadloom.BroadloomError, match="ShardedTrainer"):
        train(Trainer, folder, broadloom.shard(tiny_model("llama")))


def letters():
    """A tokenizer in which one token of six ends a sample, so that the ranks' samples end at different times."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate("PEabcd")}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="P", eos_token="E")


def match_trl(name, folder, lora=False, **changes):
    import datasets
    import peft
    import trl

    model = tiny_model("llama", vocab_size=6, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    if name == "Reward":
        model.config.num_labels = 1
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    model.save_pretrained(folder / "start")
    wait_for_rank_zero()
    texts = ["".join("abcd"[token % 4] for token in row["input_ids"][: 2 + n % 5]) for n, row in enumerate(ROWS)]
    pairs = {"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]}
    columns = {
        "SFT": {"text": texts},
        "KTO": {"prompt": texts, "completion": texts[::-1], "label": [True, False] * 16},
        "GRPO": {"prompt": texts},
    }.get(name, pairs)
    arguments = ARGUMENTS | {"per_device_train_batch_size": 2, "max_steps": 2, "save_strategy": "no"} | changes
    options, keys = {}, ("loss", "grad_norm")
    if name == "GRPO":
        arguments |= {"num_generations": 2, "max_completion_length": 16, "beta": 0.1}
        options["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
        keys += ("reward", "completions/max_length")
    plain, results = getattr(trl, f"{name}Trainer"), []
    for kind in (plain, type("Sharded", (broadloom.ShardedTrainer, plain), {})):
        output = folder / kind.__name__
        torch.manual_seed(0)
        trainer = kind(
            model=str(folder / "start"),
            args=getattr(trl, f"{name}Config")(str(output), **arguments),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=letters(),
            peft_config=peft.LoraConfig(r=2, init_lora_weights=False) if lora else None,
            **options,
        )
        run(trainer)
        trainer.save_model()
        wait_for_rank_zero()
        results.append((figures(trainer, keys), weights_in(output)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert min(figures(trainer, ["grad_norm"])) > 0

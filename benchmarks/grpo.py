"""A GRPO step, with its sampling: python -m benchmarks.grpo

A model of Qwen2.5-0.5B's shape, with random weights, samples 8 completions of 256 tokens for each of 32 prompts of 128
tokens, and takes one update. TRL generates with transformers, not with vLLM.
"""

import statistics
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import broadloom
from benchmarks.cases import Case, Figures, argument_parser, print_ratios, run_cases
from benchmarks.decoding import PROMPT_TOKENS, ROLLOUT_SHAPE, ROLLOUT_TOKENS

PROMPTS, SAMPLES, END = 32, 8, "<|endoftext|>"
ROW = 8 * (PROMPT_TOKENS + ROLLOUT_TOKENS)


def write_tokenizer(folder: str) -> str:
    """Each word is a token, so the prompts have exactly their length."""
    words = [END, *(f"w{number}" for number in range(1, ROLLOUT_SHAPE["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, END))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([END])
    tokenizer.save(path := str(Path(folder) / "tokenizer.json"))
    return path


def prompts(steps: int) -> list[dict[str, str]]:
    ids = np.random.default_rng(0).integers(1, ROLLOUT_SHAPE["vocab_size"], (steps * PROMPTS, PROMPT_TOKENS))
    return [{"prompt": " ".join(f"w{number}" for number in row)} for row in ids]


def arbitrary(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text) % 7) for text in completions]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def step_seconds(ends: list[float]) -> Figures:
    """The first step, which compiles, has only an end."""
    return {"step_s": statistics.median(stop - start for start, stop in pairwise(ends))}


def ours(steps: int, overrides: list[str]) -> Figures:
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "output": Path(folder) / "run",
            "model": {"architecture": ROLLOUT_SHAPE, "tokenizer": write_tokenizer(folder)},
            "data": {"sequence_length": ROW},
            "training": {"steps": steps, "batch_size": PROMPTS},
            "optimizer": {"lr": 1e-6},
            "checkpoint": {"enabled": False},
            "grpo": {"samples": SAMPLES, "max_new_tokens": ROLLOUT_TOKENS},
        }
        clock = [lambda _: ends.append(now())]
        last = broadloom.train(config, overrides, train_data=prompts(steps), rewards=[arbitrary], callbacks=clock)
    keys = ("sampling_seconds", "completion_tokens", "logprob_gap", "memory_allocated")
    return step_seconds(ends) | {key: last.metrics[key] for key in keys}


def peer(steps: int) -> Figures:
    import datasets
    import transformers
    import trl

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan again for each length
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(now())

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=write_tokenizer(folder), eos_token=END, pad_token=END
        )
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**ROLLOUT_SHAPE))
        settings = trl.GRPOConfig(
            folder,
            per_device_train_batch_size=PROMPTS,
            gradient_accumulation_steps=SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=ROLLOUT_TOKENS,
            max_steps=steps,
            bf16=True,
            gradient_checkpointing=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = datasets.Dataset.from_list(prompts(steps))
        trl.GRPOTrainer(model, arbitrary, settings, rows, processing_class=tokenizer, callbacks=[Clock()]).train()
    return step_seconds(ends)


def main() -> None:
    parser = argument_parser(__doc__, ["broadloom", "trl"], ["broadloom", "trl"], steps=3)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first isn't timed")
    cases = {
        "broadloom": Case(
            partial(ours, arguments.steps, arguments.set), partial(ours, 2, ["model.architecture.num_hidden_layers=2"])
        ),
        "trl": Case(partial(peer, arguments.steps), partial(import_module, "trl.trainer.grpo_trainer")),
    }
    results = run_cases({name: cases[name] for name in arguments.cases}, arguments.output)
    print_ratios(results, "step_s", [("trl", "broadloom")])


if __name__ == "__main__":
    main()

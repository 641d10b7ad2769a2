"""axolotl's `trl` section, which holds the arguments of TRL's GRPO trainer."""

import re
from pathlib import Path

from pydantic import PositiveInt

from broadloom.errors import ConfigError
from broadloom.importing.translation import Translation

_IRRELEVANT = """
    vllm trl.*vllm* trl.log_* trl.num_completions_to_print trl.use_liger_loss trl.reward_num_workers
    trl.use_data_producer trl.async_prefetch trl.prefetch_depth trl.streaming_*
"""
_IN_STEPS = "training.steps training.evaluate_every checkpoint.every optimizer.warmup_steps optimizer.decay_steps"


def translate_grpo(t: Translation) -> None:
    """TRL counts completions and updates, which have been carried as they are. A step here counts prompts."""
    _rewards(t)
    t.put("grpo.samples", samples := t.take("trl.num_generations", PositiveInt, 8))
    if (completions := t.get("training.batch_size")) % samples:
        raise ConfigError(
            "micro_batch_size",
            f"gives {completions} completions a step, which aren't groups of {samples}. Give --ranks.",
        )
    t.put("training.batch_size", completions // samples)
    t.drop("trl.generation_batch_size", when=(completions,))
    t.put("grpo.max_new_tokens", longest := t.take("trl.max_completion_length", PositiveInt, 512))
    t.put("data.sequence_length", t.get("data.sequence_length") + longest)
    t.carry("grpo.temperature", "trl.temperature", float)
    t.carry("grpo.beta", "trl.beta rl_beta", float)
    t.put("grpo.mask_truncated", t.take("trl.mask_truncated_completions", bool) or None)
    if (scale := t.take("trl.scale_rewards", bool | str)) in (False, "none"):
        t.put("grpo.scale_rewards", False)
    elif scale == "batch":
        t.note("trl.scale_rewards", "Each group is scaled by its own standard deviation.")
    if t.take("trl.loss_type", str, "dapo") != "dapo":
        t.note("trl.loss_type", "The loss is one mean over all the sampled tokens of a step, as with dapo.")
    _updates(t)
    t.drop("trl.top_p trl.repetition_penalty", when=(1,))
    t.drop("trl.multi_objective_aggregation", when=("sum_then_normalize",))
    t.drop(_IRRELEVANT)


def _updates(t: Translation) -> None:
    if (updates := t.take("trl.num_iterations", PositiveInt, 1)) == 1:
        t.drop("trl.epsilon trl.epsilon_high trl.importance_sampling_level")  # every ratio is 1
        return
    t.put("grpo.updates", updates)
    t.carry("grpo.clip_low", "trl.epsilon", float)
    t.carry("grpo.clip_high", "trl.epsilon_high", float)
    t.carry("grpo.ratio", "trl.importance_sampling_level", str)
    for key in _IN_STEPS.split():
        t.put(key, t.get(key) and -(-t.get(key) // updates))


def _rewards(t: Translation) -> None:
    names = t.take_list("trl.reward_funcs")
    weights = t.take_list("trl.reward_weights", float) or [1.0] * len(names)
    if not names or not all(re.fullmatch(r"\w+(\.\w+)+", name) for name in names):
        raise ConfigError("trl.reward_funcs", "should list functions, as module.function. A reward model can't be one.")
    if len(weights) != len(names):
        raise ConfigError("trl.reward_weights", f"should have one number for each of the {len(names)} functions.")
    t.put("grpo.rewards", [{"function": _function(n), "weight": w} for n, w in zip(names, weights, strict=True)])


def _function(name: str) -> str:
    """axolotl looks for the module in the current folder too."""
    module, _, function = name.rpartition(".")
    file = Path(*module.split(".")).with_suffix(".py")
    return f"{file.as_posix() if file.is_file() or '.' not in module else module}:{function}"

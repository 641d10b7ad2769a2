"""Which weights are trained. Other trainers say so with patterns, which are tried here on the model's own names."""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate

from broadloom.config.adapters import STACKS
from broadloom.errors import ConfigError
from broadloom.importing.translation import Translation
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Experts, Layer, Linear
from broadloom.spec.layers.experts import MULTIPLE
from broadloom.spec.units import EXPERTS, declare_units

_EMBEDDINGS = {"embed_tokens", "lm_head"}
_EVERY_LINEAR = {"all", "all-linear"}
_PLAIN_NAME = re.compile(r"[\w.-]+")


def translate_lora(t: Translation, rank: str, alpha: str, dropout: str, rslora: str) -> None:
    """The arguments are the other trainer's keys."""
    t.carry("model.lora.rank", rank, int, 8)
    t.carry("model.lora.alpha", alpha, int | float, 8)
    t.put("model.lora.rslora", t.take(rslora, bool) or None)
    if (share := t.take(dropout, float)) and t.get("objective") == "grpo":
        t.note(dropout, "GRPO runs without dropout, so that it trains the probabilities that it sampled from.")
    elif share and EXPERTS in (t.get("model.lora.targets") or ()):
        t.note(dropout, "Adapters on experts take no dropout, so no adapter has any.")
    else:
        t.put("model.lora.dropout", share or None)
    if EXPERTS in (t.get("model.lora.targets") or ()) and (own := t.get("model.lora.rank")) % MULTIPLE:
        t.put("model.lora.rank", wider := own + -own % MULTIPLE)
        t.put("model.lora.alpha", t.get("model.lora.alpha") * (wider / own) ** (0.5 if t.take(rslora, bool) else 1))
        t.note(rank, f"Adapters on experts need a multiple of {MULTIPLE}, so the rank is {wider}, at the same scale.")


def translate_targets(
    t: Translation, modules_key: str, whole_key: str, stacks_key: str = "", everywhere: bool = False
) -> None:
    """The keys are those of peft's `target_modules`, `modules_to_save` and `target_parameters`."""
    modules, stacks = t.take_list(modules_key) + (["all"] if everywhere else []), t.take_list(stacks_key)
    named = modules_key if modules else stacks_key if stacks else None
    if {name.rpartition(".")[2] for name in modules} & _EMBEDDINGS:
        t.note(
            modules_key, "The embedding and the head get no adapter. model.lora.train_embeddings trains them in full."
        )
    if (whole := {name.rpartition(".")[2] for name in t.take_list(whole_key)}) & _EMBEDDINGS:
        t.put("model.lora.train_embeddings", True)
    if whole and whole != _EMBEDDINGS:
        t.note(whole_key, "Beside the adapters, only the embedding and the head can be trained, and only together.")
    expert_blocks = _blocks_of_stacks(t, stacks_key, stacks)
    modules = [name for name in modules if name.rpartition(".")[2] not in _EMBEDDINGS]
    if not expert_blocks and (not modules or _EVERY_LINEAR & set(modules)):
        if named and not modules:
            t.note(named, "No target is left, so every linear layer of a block gets an adapter.")
        return
    if t.model:
        _find_targets(t, t.model, modules_key if modules else stacks_key, modules, expert_blocks)
    elif all(map(_PLAIN_NAME.fullmatch, modules)):
        t.put("model.lora.targets", list(dict.fromkeys(name.rpartition(".")[2] for name in modules)))
    else:
        t.note(modules_key, f"Every linear layer of a block gets an adapter. {t.model_problem}")


def freeze_all_but(t: Translation, key: str, trains: Callable[[str], bool]) -> None:
    if not t.model:
        t.note(key, f"Nothing is frozen. {t.model_problem}")
        return
    trained: list[str] = []
    frozen: list[str] = []
    for unit in declare_units(t.model):
        for weight in (weight for weight in unit.parameters if not weight.frozen):
            own = [weight.name.removeprefix(unit.prefix), *weight.stored_as]
            (trained if any(map(trains, _spellings(t.model, unit.prefix, own))) else frozen).append(weight.name)
    if not trained:
        raise ConfigError(key, "leaves no weight of this model to train.")
    mixed = {start for name in trained for start in _starts(name)}
    widest = (next(start for start in _starts(name) if start not in mixed) for name in frozen)
    t.put("model.freeze", list(dict.fromkeys(widest)))


def pattern(key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ConfigError(key, f"isn't a regular expression: {error}.") from None


def _blocks_of_stacks(t: Translation, key: str, stacks: list[str]) -> set[int]:
    """The blocks whose experts are named. peft takes any parameter, and knows it by the end of its name."""
    if not stacks:
        return set()
    if not (model := t.native):
        t.note(key, "These get no adapter. That needs a native family with experts, and its config.json.")
        return set()
    found = {
        (stack, number, name.rpartition(".")[2])
        for number, (prefix, block) in enumerate(zip(model.block_names, model.blocks, strict=True))
        for experts in block.find(Experts)
        for name in _spellings(model, f"{prefix}.{experts.name}.", list(STACKS))
        for stack in stacks
        if f".{name}".endswith(f".{stack}")
    }
    if others := set(stacks) - {stack for stack, *_ in found}:
        t.note(key, f"{min(others)} gets no adapter, since it is no stack of experts in this model.")
    blocks = {number for _, number, _ in found}
    if len({place[1:] for place in found}) < 2 * len(blocks):
        t.note(key, "Where one of the experts' two stacks gets an adapter, both do.")
    return blocks


def _find_targets(t: Translation, model: Architecture, key: str, modules: list[str], experts: set[int]) -> None:
    """As in peft, a name that matches nothing is passed over. Each block's layers are keyed by its number."""
    ends = (f"(.*\\.)?{re.escape(name)}" if _PLAIN_NAME.fullmatch(name) else name for name in modules)
    patterns, everywhere = [pattern(key, text) for text in ends], bool(_EVERY_LINEAR & set(modules))
    matches: dict[tuple[int, str], bool] = {}
    for number, (prefix, block) in enumerate(zip(model.block_names, model.blocks, strict=True)):
        for name, own in _adaptable(block):
            named = any(each.fullmatch(full) for each in patterns for full in _spellings(model, f"{prefix}.", own))
            matches[number, name] = named or (number in experts if name == EXPERTS else everywhere)
    if not (chosen := [place for place, match in matches.items() if match]):
        raise ConfigError(key, "matches no linear layer in the blocks of this model.")
    names, layers = dict.fromkeys(name for _, name in chosen), sorted({number for number, _ in chosen})
    passed_over = {name.rpartition(".")[2] for _, name in matches if name not in names}
    short = (name if (end := name.rpartition(".")[2]) in passed_over else end for name in names)
    t.put("model.lora.targets", list(dict.fromkeys(short)))
    extra = {number for (number, name), match in matches.items() if name in names and not match}
    if extra and not t.get("model.lora.layers"):
        t.put("model.lora.layers", layers)
    if extra & set(layers):
        t.note(key, "A block that has adapters here has one on each of the targets.")


def _adaptable(block: Layer) -> Iterator[tuple[str, list[str]]]:
    """Each target's name here, and in peft. That knows experts by the linear layers that they once were."""
    for linear in block.find(Linear):
        yield linear.name, [linear.name]
    for experts in block.find(Experts):
        yield EXPERTS, [name.removesuffix(".weight") for name in experts.stored_as]


def _spellings(model: Architecture, prefix: str, names: list[str]) -> Iterator[str]:
    """A config may be written for a version of transformers whose modules had the names that the files still have."""
    for name in names:
        yield from (whole := prefix + name.format(0), model.name_in_files(whole))


def _starts(name: str) -> Iterator[str]:
    return accumulate(name.split("."), lambda start, part: f"{start}.{part}")

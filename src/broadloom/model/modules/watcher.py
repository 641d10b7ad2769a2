"""What one forward pass shows of a transformers model: its layers, what each reads and keeps, and its logits."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from broadloom.model.modules.attention import UnfitError
from broadloom.model.modules.skeleton import stored_tensors
from broadloom.model.modules.stages import Anatomy


@dataclass
class Findings:
    """Stages are numbered as units are: 0 before the layers, then each layer, then what comes after."""

    anatomy: Anatomy
    table: str  # the embedding's weight
    width: int = 0  # of the hidden state
    read: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))  # the tensors that each stage reads
    kept: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # the values that it saves for a token
    learning: set[str] = field(default_factory=set)  # the parameters that a gradient reaches
    linears: dict[str, bool] = field(default_factory=dict)  # those that are called, and whether each is transposed
    slow_because: str | None = None  # why it doesn't run packed
    hands_on_more: bool = False


class Watcher:
    def __init__(self, model: nn.Module, head: str, tokens: int) -> None:
        tensors = stored_tensors(model)
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._seen = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        self._model, self._head, self._moment = model, head, 0  # which counts the calls' beginnings and ends
        self._tokens = tokens
        self._calls: dict[str, list[tuple[int, int, Any, Any]]] = defaultdict(list)
        self._reads: set[tuple[int, str]] = set()
        self._saves: list[tuple[int, Tensor]] = []
        self._linears: dict[str, bool] = {}
        self.features = self._given = torch.empty(0)
        lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
        for name, module in model.named_modules():
            if (parent := name.rpartition(".")[0]) in lists and not any(parent.startswith(f"{n}.") for n in lists):
                module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
                module.register_forward_hook(partial(self._leave, name))
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                module.register_forward_hook(partial(self._note_linear, name))
        vars(model.get_submodule(head))["forward"] = self._give_logits

    def note_arguments(self, arguments: Any) -> None:
        self._reads |= {(self._moment, self._names[id(x)]) for x in tree_leaves(arguments) if id(x) in self._names}

    def note_saved(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and (address := tensor.untyped_storage().data_ptr()) not in self._seen:
            self._seen.add(address)
            self._saves.append((self._moment, tensor))
        return tensor

    def findings(self, table: str, logits: Tensor) -> Findings:
        layers = self._layers()
        calls = [self._calls[name][0] for name in layers]
        outputs = tuple(None if isinstance(x, Tensor) else tuple(map(torch.is_tensor, x[1:])) for *_, x in calls)
        scale, cap = _logit_function(self._given, logits)
        bias = self._names.get(id(self._model.get_submodule(self._head).bias))
        found = Findings(Anatomy(layers, outputs, self._head, bias, logit_scale=scale, logit_cap=cap), table)
        found.width, found.linears = calls[0][2].numel() // self._tokens, self._linears

        def stage(moment: int) -> int:
            inside = (index + 1 for index, (start, end, *_) in enumerate(calls) if start <= moment < end)
            return len(calls) + 1 if moment >= calls[-1][1] else next(inside, 0)

        for moment, name in self._reads:
            found.read[stage(moment)].add(name)
        for moment, tensor in self._saves:
            found.kept[stage(moment)] += tensor.numel() / self._tokens
        found.learning = {self._names[id(leaf)] for leaf in _leaves(self.features) if id(leaf) in self._names}
        return found

    def _layers(self) -> tuple[str, ...]:
        """Of the lists of modules that were called, the one with the most weights."""
        lists = defaultdict(list)
        for name in self._calls:
            lists[name.rpartition(".")[0]].append(name)
        sizes = {name: sum(p.numel() for p in self._model.get_submodule(name).parameters()) for name in lists}
        if not sizes:
            raise UnfitError("it has no list of layers")
        layers = lists[max(sizes, key=sizes.__getitem__)]
        weights = [id(p) for name in layers for p in self._model.get_submodule(name).parameters()]
        if any(self._calls[name][1:] for name in layers) or len(set(weights)) < len(weights):
            raise UnfitError("its layers share weights")
        return tuple(layers)

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._moment += 1
        self._calls[name].append((self._moment, 0, [*args, *kwargs.values()][0], None))

    def _leave(self, name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        self._moment += 1
        start, _end, hidden, _output = self._calls[name].pop()
        self._calls[name].append((start, self._moment, hidden, output))

    def _note_linear(self, name: str, module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        transposed = not isinstance(module, nn.Linear)
        if inputs and isinstance(output, Tensor) and module.weight.ndim == 2:
            sides = (inputs[0].shape[-1], output.shape[-1])
            if tuple(module.weight.shape) == (sides if transposed else sides[::-1]):
                self._linears[name] = transposed

    def _give_logits(self, features: Tensor) -> Tensor:
        """Values from which `_logit_function` can tell what the model does to its logits."""
        size = len(self._model.get_parameter(f"{self._head}.weight"))
        self.features, self._given = features, torch.linspace(-40, 40, size).repeat(*features.shape[:-1], 1)
        self._given[..., :2] = torch.tensor([2.0**-20, 2.0**40])
        return self._given.clone()


def stage_tensors(findings: Findings, stage: int, names: Any) -> list[str]:
    """A layer has all that lies in it. The two ends have what they were seen to read."""
    prefixes = tuple(f"{name}." for name in findings.anatomy.layers)
    if 0 < stage <= len(prefixes):
        return [name for name in names if name.startswith(prefixes[stage - 1])]
    return [name for name in names if name in findings.read[stage] and not name.startswith(prefixes)]


def _logit_function(given: Tensor, logits: Tensor) -> tuple[float, float | None]:
    """The scale and the soft cap."""
    if logits.shape == given.shape:
        small, large = logits.flatten()[:2].tolist()
        scale = small * 2**20
        scale, cap = 1.0 if abs(scale - 1) < 1e-6 else scale, large if large < scale * 2**30 else None
        if torch.allclose(logits, cap * torch.tanh(given * scale / cap) if cap else given * scale, rtol=1e-4):
            return scale, cap
    raise UnfitError("it does more to its logits than scale and cap them")


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """The tensors that its gradient reaches."""
    waiting: list[Any] = [output.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable

"""Runs a model on a few tokens to find out how it can be trained, so that no list of families has to be trusted.

The model first runs as transformers runs it, on one document. Each way of running it in stages, from the fastest down,
must then give the same features and the same gradients with another document before that one.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from broadloom.errors import summary
from broadloom.model.batch import Batch, Documents
from broadloom.model.modules.attention import OURS, ChangedScoresError, UnfitError
from broadloom.model.modules.skeleton import stored_tensors, with_tensors
from broadloom.model.modules.stages import Anatomy, Stages, model_inputs
from broadloom.model.modules.stand_ins import ThinMatmuls, stand_in

_OTHER, _OWN, _SCORED = 5, 9, 7  # tokens: the document before, the one that counts, and those of it that are scored
_WINDOW = 3  # so that a window matters within so few tokens
_TOLERANCE = 2e-3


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


def probe(model: Any) -> Findings:
    """Raises `UnfitError` with the reason if there is no right way to train the model."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), _quietly():
        try:
            examined = _Probe(model)
        except UnfitError:
            raise
        except Exception as error:
            raise UnfitError(f"it fails on a few tokens ({summary(error)})") from error
        return examined.choose()


class _Probe:
    def __init__(self, model: Any) -> None:
        self._model = with_tensors(model, stand_in).to("cpu").eval()
        config, self._embedding = self._model.config, _last(model, model.get_input_embeddings(), nn.Embedding)
        config._attn_implementation = config._experts_implementation = "eager"
        for key in ("sliding_window", "attention_chunk_size"):
            if getattr(config.get_text_config(), key, None):
                setattr(config.get_text_config(), key, _WINDOW)
        self._tokens = _plain_tokens(config, len(self._model.get_submodule(self._embedding).weight))
        self._findings, self._features, self._gradient = self._run_whole()

    def choose(self) -> Findings:
        findings, reasons = self._findings, list[UnfitError]()
        ways = [(OURS, True), (OURS, False), ("sdpa", False), ("eager", False)]
        for attention, packed in ways:
            if attention == "sdpa" and (not self._model._supports_sdpa or ChangedScoresError in map(type, reasons)):
                continue
            try:
                anatomy = self._try(replace(findings.anatomy, attention=attention, packed=packed))
            except UnfitError as error:
                reasons.append(error)
                continue
            try:
                self._compare(anatomy, carrying=False)
            except UnfitError:
                findings.hands_on_more = True
            return replace(findings, anatomy=anatomy, slow_because=str(reasons[0]) if reasons else None)
        raise reasons[-1]

    def _try(self, anatomy: Anatomy) -> Anatomy:
        self._compare(anatomy)
        features, _ = self._run_in_stages(anatomy, training=True)
        return replace(anatomy, random=not _close(features, self._features))

    def _compare(self, anatomy: Anatomy, carrying: bool = True) -> None:
        features, gradient = self._run_in_stages(anatomy, carrying=carrying)
        if gradient[:_OTHER].any():
            raise UnfitError("packed documents would see each other")
        if not _close(features, self._features) or not _close(gradient, self._gradient):
            raise UnfitError("packing changes its results" if anatomy.packed else "its layers can't be run one by one")

    def _run_in_stages(self, anatomy: Anatomy, training: bool = False, carrying: bool = True) -> tuple[Tensor, Tensor]:
        """Each stage has only its own weights and its own graph. Without `carrying`, it is as on a pipeline's ranks."""
        real, findings = stored_tensors(self._model), self._findings
        model = with_tensors(self._model, lambda _, tensor: tensor.new_zeros(()).expand(tensor.shape))
        gains, buffers = (
            self._add_gains(model),
            {n: t.clone() for n, t in real.items() if not isinstance(t, nn.Parameter)},
        )
        positions = torch.cat([torch.arange(_OTHER), torch.arange(_OWN)])
        batch = Batch(
            self._tokens, positions, Documents((_OTHER, _OWN), torch.tensor([0, _OTHER, _OTHER + _OWN]).int())
        )
        given = real | {name: buffer.clone() for name, buffer in buffers.items()}

        def tensors(stage: int) -> dict[str, Tensor]:
            prefix = f"{anatomy.layers[stage - 1]}." if 0 < stage <= len(anatomy.layers) else ""
            return {n.removeprefix(prefix): given[n] for n in stage_tensors(findings, stage, real)}

        try:
            stages = Stages(model, anatomy)
            stages.train(training)
            with ThinMatmuls():
                output, groups = stages.before_layers(batch, tensors(0))
                graphs: list[tuple[Tensor, Tensor]] = [(gains, output)]
                for index in range(len(anatomy.layers)):
                    leaf = output.detach().requires_grad_()
                    with torch.no_grad():
                        own = groups if carrying else stages.before_layers(batch, {})[1]
                    graphs.append((leaf, output := stages.layer(index, leaf, own, tensors(index + 1))))
                leaf = output.detach().requires_grad_()
                features = stages.after_layers(leaf, batch, tensors(len(anatomy.layers) + 1))[_OTHER:]
            (gradient,) = torch.autograd.grad(_score(features), leaf)
            for leaf, output in reversed(graphs):
                (gradient,) = torch.autograd.grad(output, leaf, gradient)
        except UnfitError:
            raise
        except Exception as error:  # a model meets a way that it wasn't written for with any kind of error
            raise UnfitError(f"it can't be run in stages ({summary(error)})") from error
        if changed := [name for name, buffer in buffers.items() if not torch.equal(buffer, given[name])]:
            raise UnfitError(f"its forward pass changes the buffer {changed[0]}")
        return features.detach(), gradient

    def _add_gains(self, model: nn.Module) -> Tensor:
        """A factor of one on each token's embedding. Their gradient shows which tokens a result depends on."""
        gains = torch.ones(len(self._tokens), requires_grad=True)

        def scale(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output * ((inputs[0][..., None] == self._tokens) * (gains - 1)).sum(-1, keepdim=True).add(1)

        model.get_submodule(self._embedding).register_forward_hook(scale)
        return gains

    def _run_whole(self) -> tuple[Findings, Tensor, Tensor]:
        model = with_tensors(self._model, lambda _, tensor: tensor.detach())
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        gains, watcher = self._add_gains(model), _Watcher(model, _last(model, model.get_output_embeddings(), nn.Linear))
        with ThinMatmuls(watcher.note_arguments), saved_tensors_hooks(watcher.note_saved, lambda tensor: tensor):
            logits = model(**model_inputs(self._tokens[None, _OTHER:])).logits
        findings = watcher.findings(f"{self._embedding}.weight", logits)
        features = watcher.features.reshape(_OWN, -1) * findings.anatomy.logit_scale
        (gradient,) = torch.autograd.grad(_score(features), gains)
        if gradient[_OTHER + _SCORED :].any():
            raise UnfitError("its tokens see later ones, so it isn't causal")
        return findings, features.detach(), gradient


class _Watcher:
    """Follows one forward pass of the whole model."""

    def __init__(self, model: nn.Module, head: str) -> None:
        tensors = stored_tensors(model)
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._seen = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        self._model, self._head, self._moment = model, head, 0  # which counts the calls' beginnings and ends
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
        found.width, found.linears = calls[0][2].numel() // _OWN, self._linears

        def stage(moment: int) -> int:
            inside = (index + 1 for index, (start, end, *_) in enumerate(calls) if start <= moment < end)
            return len(calls) + 1 if moment >= calls[-1][1] else next(inside, 0)

        for moment, name in self._reads:
            found.read[stage(moment)].add(name)
        for moment, tensor in self._saves:
            found.kept[stage(moment)] += tensor.numel() / _OWN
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


def _last(model: nn.Module, part: nn.Module | None, kind: type[nn.Module]) -> str:
    """The name of the last module of this kind in a part of the model."""
    found = [module for module in part.modules() if isinstance(module, kind)] if part else []
    if not found or (kind is nn.Linear and type(found[-1]).forward is not nn.Linear.forward):
        raise UnfitError(f"it has no plain {kind.__name__} for its vocabulary")
    return next(name for name, module in model.named_modules() if module is found[-1])


def _plain_tokens(config: Any, vocabulary: int) -> Tensor:
    """Different ones, none of which means anything to the model."""
    settings = config.to_dict() | config.get_text_config().to_dict()
    special = tree_leaves([value for key, value in settings.items() if "token_i" in key])
    return torch.tensor([token for token in range(3, min(vocabulary, 200)) if token not in special][: _OTHER + _OWN])


def _score(features: Tensor) -> Tensor:
    return (features[:_SCORED] * torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0))).sum()


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= _TOLERANCE * expected.norm())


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


@contextmanager
def _quietly() -> Iterator[None]:
    """Ways that are tried and dropped would fill the log with transformers' warnings."""
    log = logging.getLogger("transformers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)

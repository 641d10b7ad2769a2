"""Runs a model on a few tokens to find out how it can be trained, so that no list of families has to be trusted.

The model first runs as transformers runs it, on one document. Each way of running it in stages, from the fastest down,
must then give the same features and the same gradients with another document before that one.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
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
from broadloom.model.modules.watcher import Findings, Watcher, stage_tensors

_OTHER, _OWN, _SCORED = 5, 9, 7  # tokens: the document before, the one that counts, and those of it that are scored
_WINDOW = 3  # so that a window matters within so few tokens
_TOLERANCE = 2e-3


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
        gains = self._add_gains(model)
        buffers = {name: tensor for name, tensor in real.items() if not isinstance(tensor, nn.Parameter)}
        positions = torch.cat([torch.arange(_OTHER), torch.arange(_OWN)])
        bounds = torch.tensor([0, _OTHER, _OTHER + _OWN], dtype=torch.int32)
        batch = Batch(self._tokens, positions, Documents((_OTHER, _OWN), bounds))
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
        head = _last(model, model.get_output_embeddings(), nn.Linear)
        gains, watcher = self._add_gains(model), Watcher(model, head, _OWN)
        with ThinMatmuls(watcher.note_arguments), saved_tensors_hooks(watcher.note_saved, lambda tensor: tensor):
            logits = model(**model_inputs(self._tokens[None, _OTHER:])).logits
        findings = watcher.findings(f"{self._embedding}.weight", logits)
        features = watcher.features.reshape(_OWN, -1) * findings.anatomy.logit_scale
        (gradient,) = torch.autograd.grad(_score(features), gains)
        if gradient[_OTHER + _SCORED :].any():
            raise UnfitError("its tokens see later ones, so it isn't causal")
        return findings, features.detach(), gradient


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

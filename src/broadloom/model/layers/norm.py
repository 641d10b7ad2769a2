"""RMSNorm and LayerNorm over the residual stream."""

from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Hidden
from broadloom.model.layers.base import Layer, Scope
from broadloom.spec import layers as specs


class Norm:
    def __init__(self, spec: specs.Norm, scope: Scope) -> None:
        self._weight, self._bias = gain_of(spec, scope), scope[f"{spec.name}.bias"] if spec.centred else None
        self._eps, self._gathered = spec.eps, scope.splits.tensor.size > 1

    def __call__(self, x: Tensor) -> Tensor:
        return self.of(Hidden(x))[1]

    def of(self, hidden: Hidden, reader: Layer | None = None) -> tuple[Tensor, Tensor]:
        """The stream with its update added, and its norm, in the form in which `reader` takes it."""
        float8 = reader.float8_input if reader and not self._gathered else None
        return ops.add_norm(hidden.stream, hidden.update, self._weight, self._bias, self._eps, float8)


def gain_of(spec: specs.Norm, scope: Scope) -> ops.Gain:
    weight = scope[f"{spec.name}.weight"]
    return ops.OnePlus(weight) if spec.one_plus else weight

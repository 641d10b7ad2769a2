"""What each unit asks of a device: arithmetic, memory traffic and launches. Time is a weighted sum of these."""

from dataclasses import dataclass, fields
from operator import add, attrgetter, mul
from typing import NamedTuple

from broadloom.plan.estimate.work import attention_flops
from broadloom.plan.job import Job, Product
from broadloom.plan.layout.buffers import ALIGNMENT, round_up

# Attention computes whole tiles, so along the diagonal each query reads about this many keys in vain.
_WASTED_KEYS = 64
_CHUNK_LOGITS = 2**29  # as the head has it on a GPU


@dataclass(frozen=True, slots=True)
class Load:
    flops: float = 0  # in bf16 or fp32 products
    fp8_flops: float = 0
    dense_attention_flops: float = 0  # in cuDNN's kernels
    sparse_attention_flops: float = 0  # in ours, which also serve windows
    pairs: float = 0  # of a query and a key, for each pass of the softmax
    operand_bytes: float = 0  # moved by products, and mostly hidden behind their arithmetic
    streamed_bytes: float = 0  # moved by kernels that do little else
    launches: float = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(add, amounts(self), amounts(other)))

    def seconds(self, rates: "Load") -> float:
        """`rates` has the seconds that one of each takes."""
        return sum(map(mul, amounts(self), amounts(rates)))


amounts = attrgetter(*(field.name for field in fields(Load)))


class Passes(NamedTuple):
    forward: Load
    backward: Load  # without the weight-gradient products
    weight_gradient: Load

    def plus(self, other: "Passes") -> "Passes":
        return Passes(*(own + more for own, more in zip(self, other, strict=True)))


def unit_load(job: Job, unit: int, tokens: int) -> Passes:
    match job.model.units[unit].kind:
        case "embedding":
            rows = tokens * job.architecture.hidden_size
            lookup = Load(streamed_bytes=4 * rows * job.element, launches=6)
            return Passes(lookup, Load(streamed_bytes=rows * (job.element + 8), launches=12), Load())
        case "block":
            return _block(job, unit, tokens)
        case "head":
            return Passes(_head(job, tokens), Load(), Load())


def update_load(job: Job, elements: int, units: int) -> Load:
    """The norm reads the gradient. AdamW reads it again, reads and writes three fp32 buffers, and writes the shadow."""
    load = Load(streamed_bytes=elements * (4 + 4 + 24 + job.element), launches=3 * units + 16)
    return load + Load(streamed_bytes=5 * elements, launches=8 * units) if job.precision == "fp8" else load


def logits_shape(job: Job, tokens: int) -> tuple[int, int]:
    """One chunk of the head's logits."""
    width = round_up(job.architecture.vocab_size, job.grid.tensor * ALIGNMENT) // job.grid.tensor
    return min(tokens, 1 << (max(1, _CHUNK_LOGITS // width).bit_length() - 1)), width


def _block(job: Job, unit: int, tokens: int) -> Passes:
    qkv, _, up, down = products = job.products(unit)
    stream = job.architecture.hidden_size / job.grid.tensor

    def streamed(width: float, launches: int) -> Load:
        return Load(streamed_bytes=width * tokens * job.element, launches=launches)

    # Two norms with their residual adds, the rotation, and the activation, which the products beside it partly hide.
    share = 0.5 if job.fuses_swiglu(unit) and job.precision != "fp8" else 1
    forward = streamed(8 * stream + 2 * qkv.outputs + share * (up.outputs + down.inputs), launches=4)
    backward = streamed(8 * stream + 2 * qkv.outputs + share * (2 * up.outputs + down.inputs), launches=9)
    for product in job.remade_inputs(unit):
        backward += streamed(product.inputs + (up.outputs if product is down else stream), launches=1)
    passes = Passes(forward, backward, Load()).plus(_attention(job, unit, tokens))
    for product in products:
        passes = passes.plus(_product(job, product, tokens))
    return passes


def _attention(job: Job, unit: int, tokens: int) -> Passes:
    a, (qkv, output, _, _) = job.architecture, job.products(unit)
    keys = attention_flops(a, job.config.data.sequence_length)[unit - 1] / (4 * a.head_dim) + a.heads * _WASTED_KEYS
    pairs = tokens * keys / job.grid.tensor
    moved = (qkv.outputs + output.inputs) * tokens * job.element
    window = a.window_of(unit - 1)
    dense = not a.is_sparse(unit - 1) and (window is None or window >= job.config.data.sequence_length)
    copies, more_launches = (2, 4) if job.grid.context > 1 else (0, 0)  # context ranks reorder what they trade

    def one_pass(products: int, softmaxes: int, sweeps: int, launches: int) -> Load:
        flops = 2 * products * a.head_dim * pairs
        arithmetic = Load(dense_attention_flops=flops) if dense else Load(sparse_attention_flops=flops)
        traffic = Load(streamed_bytes=(sweeps + copies) * moved, launches=launches + more_launches)
        return arithmetic + traffic + Load(pairs=softmaxes * pairs)

    # The backward pass works the scores out again, so it has five products for the forward's two.
    return Passes(one_pass(2, 1, sweeps=1, launches=1), one_pass(5, 2, sweeps=3, launches=4), Load())


def _product(job: Job, product: Product, tokens: int) -> Passes:
    weights, sides = product.inputs * product.outputs, (product.inputs + product.outputs) * tokens
    if job.precision == "fp8":
        # A cast reads a tensor and writes it in two layouts. SwiGLU's kernels do that as they go.
        one = Load(fp8_flops=2 * weights * tokens, operand_bytes=weights + 1.5 * sides, launches=1)
        widths = (min(width, 2 * job.architecture.hidden_size) for width in (product.inputs, product.outputs))
        casts = [Load(streamed_bytes=4 * width * tokens, launches=3) for width in widths]
        casts[1] += Load(streamed_bytes=2 * weights, launches=1)  # the weight's transpose
    else:
        one = Load(flops=2 * weights * tokens, operand_bytes=(weights + sides) * job.element, launches=1)
        casts = [Load(), Load()]
    gradient = one + Load(operand_bytes=(8 - job.element) * weights) if product.trained else Load()
    passes = Passes(one + casts[0], one + casts[1], gradient)
    if not product.adapters:
        return passes
    # An adapter's products are so thin that they only stream their wide side.
    inputs, outputs = (width * tokens * job.element for width in (product.adapters * product.inputs, product.outputs))
    moved = (inputs + 2 * outputs, 2 * inputs + outputs, inputs + outputs)
    thin = (Load(streamed_bytes=size, launches=n * product.adapters) for size, n in zip(moved, (3, 3, 2), strict=True))
    return passes.plus(Passes(*thin))


def _head(job: Job, tokens: int) -> Load:
    hidden = job.architecture.hidden_size
    norm = Load(streamed_bytes=8 * tokens * hidden * job.element / job.grid.tensor, launches=16)
    if not job.training:
        return norm
    rows, vocabulary = logits_shape(job, tokens)
    chunks, logits = -(-tokens // rows), tokens * vocabulary

    def product(width: int, weight_bytes: int) -> Load:
        operands = chunks * vocabulary * width * weight_bytes + (logits + tokens * width) * job.element
        return Load(flops=2 * logits * width, operand_bytes=operands, launches=chunks)

    def sweeps(count: int) -> Load:
        return Load(streamed_bytes=count * logits * job.element, launches=count * chunks)

    plain = product(hidden, job.element)
    load = norm + plain + plain + sweeps(3 if job.grid.tensor > 1 else 2)
    if not job.model.units[job.model.units[-1].owner].parameters[0].frozen:
        load += product(hidden, 8)
    if job.config.objective == "dpo":
        load += plain + sweeps(1)
    if job.teacher:
        load += product(job.teacher.architecture.hidden_size, job.element) + sweeps(3)
    return load

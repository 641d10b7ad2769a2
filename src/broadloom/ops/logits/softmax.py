"""What the head does with one chunk of logits, [tokens, padded vocabulary].

Only the first `size` columns are real. `columns` holds each token's label as a column, which is outside them if the
token has no label or another rank holds it.
"""

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened


@has_kernel
def softmax_statistics(logits: Tensor, size: int, columns: Tensor, temperature: float) -> Tensor:
    """fp32 [2, tokens]: the log of the sum of `exp(logits / temperature)`, and the label's logit or 0."""
    real = widened(logits[:, :size])
    log_sum = (real if temperature == 1 else real / temperature).logsumexp(-1)
    places, held = _label_places(columns, size)
    return torch.stack([log_sum, logits.gather(1, places).where(held, 0).squeeze(1)]).float()


@has_kernel
def cross_entropy_in_place(
    logits: Tensor, size: int, columns: Tensor, scale: Tensor, z_loss: float, statistics: Tensor | None
) -> Tensor:
    """Replace the logits with their gradient. Return their statistics, which are worked out here unless given."""
    if statistics is None:
        statistics = softmax_statistics(logits, size, columns, 1.0)
    log_sum, scale = statistics[0, :, None], scale[:, None]
    gradient = widened(logits).sub_(log_sum).exp_().mul_(scale * (1 + 2 * z_loss * log_sum))
    _store_gradient(logits, gradient, size, columns, scale)
    return statistics


@has_kernel
def distillation_in_place(
    logits: Tensor,
    teacher_logits: Tensor,
    size: int,
    columns: Tensor,
    scale: Tensor,
    log_sums: Tensor,
    temperature: float,
    label_weight: float,
) -> Tensor:
    """Replace the student's logits with their gradient, and return these columns' part of the divergence.

    `log_sums` is [3, tokens]: the student's, the student's at the temperature, and the teacher's at the temperature.
    """
    plain, soft, teacher_soft = log_sums[:, :, None]
    scale, gradient = scale[:, None], widened(logits)
    student = gradient[:, :size] / temperature - soft
    teacher = widened(teacher_logits[:, :size]) / temperature - teacher_soft
    wanted = teacher.exp()
    divergence = (wanted * (teacher - student)).sum(-1).float()
    gradient.sub_(plain).exp_().mul_(scale * label_weight)
    gradient[:, :size].addcmul_(student.exp_() - wanted, scale * (1 - label_weight) * temperature)
    _store_gradient(logits, gradient, size, columns, scale * label_weight)
    return divergence


@has_kernel
def policy_gradient_in_place(
    logits: Tensor, size: int, columns: Tensor, scale: Tensor, log_sum: Tensor, temperature: float
) -> Tensor:
    """Replace the logits with `scale * (probabilities - labels)`, and return these columns' part of the entropy."""
    logprobs = (widened(logits) / temperature).sub_(log_sum[:, None])
    probabilities = logprobs.exp()
    entropy = -logprobs.mul_(probabilities)[:, :size].sum(-1).float()
    _store_gradient(logits, probabilities.mul_(scale[:, None]), size, columns, scale[:, None])
    return entropy


def _label_places(columns: Tensor, size: int) -> tuple[Tensor, Tensor]:
    held = (columns >= 0) & (columns < size)
    return columns.where(held, 0).long()[:, None], held[:, None]


def _store_gradient(logits: Tensor, gradient: Tensor, size: int, columns: Tensor, label_scale: Tensor) -> None:
    places, held = _label_places(columns, size)
    gradient.scatter_add_(1, places, -label_scale.where(held, 0).to(gradient.dtype))
    gradient[:, size:] = 0
    logits.copy_(gradient)

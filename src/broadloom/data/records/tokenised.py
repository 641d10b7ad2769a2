"""Records that are tokens already: their masks, their padding, and the examples that are packed in them."""

import itertools

import numpy as np
from numpy.typing import NDArray

from broadloom.data.records.fields import Fields, RecordError, is_blank
from broadloom.data.records.turns import as_list
from broadloom.data.rows import IGNORED
from broadloom.text import Example, Refusal

LARGEST_TOKEN = 2**31 - 1
MASKS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")  # a target is 1 in all that are given
NO_TARGET = Refusal("no token to train on")

Integers = NDArray[np.int64]


def to_examples(fields: Fields) -> list[Example | Refusal]:
    ids = _integers(fields, "input_ids", required=True)
    if (ids < 0).any():
        raise RecordError(f"`{fields.name('input_ids')}` holds the negative id {ids.min()}.")
    labels = _for_each_token(fields, "labels", ids)
    targets = labels != IGNORED
    if (labels != ids)[targets].any():
        raise RecordError(f"each of `{fields.name('labels')}` must be its own token's id, unshifted, or {IGNORED}.")
    ones = np.ones_like(ids)
    for mask in MASKS:
        targets &= _for_each_token(fields, mask, ones) > 0

    # Packers number a row's examples in the attention mask, or restart the positions, or list the lengths.
    numbers = _for_each_token(fields, "attention_mask", ones)
    real = np.flatnonzero(numbers)
    positions = _for_each_token(fields, "position_ids", np.arange(len(ids)))
    opens = (np.diff(numbers[real]) != 0) | (np.diff(positions[real]) <= 0)
    lengths = _integers(fields, "seq_lengths")
    if len(lengths) and (lengths.min() < 0 or lengths.sum() not in (len(ids), len(real))):
        raise RecordError(f"`{fields.name('seq_lengths')}` must add up to the number of tokens, {len(real)}.")
    listed = real.searchsorted(lengths.cumsum()) if lengths.sum() == len(ids) else lengths.cumsum()
    borders = sorted({0, *(np.flatnonzero(opens) + 1).tolist(), *listed.tolist(), len(real)})

    tokens, targets = ids[real].astype(np.uint32), targets[real]
    targets[borders[:-1]] = False
    # Padding that has no mask comes apart into single tokens, which are no examples.
    spans = [slice(start, stop) for start, stop in itertools.pairwise(borders) if stop - start > 1]
    return [Example(tokens[span], targets[span]) if targets[span].any() else NO_TARGET for span in spans] or [NO_TARGET]


def _for_each_token(fields: Fields, field: str, default: Integers) -> Integers:
    if is_blank(fields.peek(field)):
        return default
    if len(values := _integers(fields, field)) != len(default):
        raise RecordError(f"`{fields.name(field)}` must have one entry for each of the {len(default)} tokens.")
    return values


def _integers(fields: Fields, field: str, required: bool = False) -> Integers:
    values = as_list(fields.take(field, required), fields.name(field))
    types = set(map(type, values))
    is_whole = types <= {int} or ("mask" in field and types <= {int, bool, float} and set(values) <= {0, 1})
    if not is_whole or (values and not IGNORED <= min(values) <= max(values) <= LARGEST_TOKEN):
        wanted = "0s and 1s" if field in MASKS else f"whole numbers from 0 to {LARGEST_TOKEN:,}"
        raise RecordError(f"`{fields.name(field)}` must be a flat list of {wanted}.")
    return np.array(values, dtype=np.int64)

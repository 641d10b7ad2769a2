from unittest.mock import patch

import pytest
import torch

from broadloom.comm.streams import SideStream
from broadloom.engine import side_products
from tests.ranks import run_ranks
from tests.training.harness import assert_same_tensors, merge, take_steps
from tests.training.test_layouts import LORA, ON_GPU, RECOMPUTED, Layout


def take_plain_and_side_steps(config):
    """The side stream is held up, so a missing wait or a reused operand spoils the gradients."""
    plain, delays = take_steps(config), []

    def delay():
        if torch.cuda.current_stream() != torch.cuda.default_stream():
            delays.append(torch.cuda.current_stream().priority)
            torch.cuda._sleep(3_000_000)

    with patch.object(side_products, "LEAST_ELEMENTS", 0), patch.object(SideStream, "disturb", delay):
        side = take_steps(config)
    assert 0 in delays
    return plain, side


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        Layout(1, "zero: 3", RECOMPUTED, ON_GPU),
        Layout(1, "zero: 3", LORA, ON_GPU),
        Layout(1, "zero: 3", ("training.precision=fp8",), ON_GPU),
        Layout(2, "zero: 3, reduce_precision: bf16", (), ON_GPU),
    ],
    ids=str,
)
def test_products_on_the_side_stream_give_the_same_gradients(layout):
    config = layout.config("training.device=cuda")
    if layout.ranks == 1:
        ranks = [take_plain_and_side_steps(config)]
    else:
        ranks = run_ranks(take_plain_and_side_steps, layout.ranks, config, device="cuda")
    plain, side = map(merge, zip(*ranks, strict=True))
    assert_same_tensors(side.gradients[0], plain.gradients[0], tolerance=0)

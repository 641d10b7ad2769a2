import numpy as np
import pytest

from broadloom.attention import LocalStride
from broadloom.config.schema import SparseAttentionConfig
from broadloom.spec.families import Qwen2
from tests.attention.oracle import defined_mask
from tests.plan.jobs import llama

DENSE = llama(256, 64, 128, layers=4, heads=6, kv_heads=3, head_dim=16)


def attended_pairs(architecture, lengths):
    return sum(block.mixing_flops(np.array(lengths, dtype=np.int64)) for block in architecture.blocks) / (4 * 16)


def test_dense_is_half_the_square():
    assert attended_pairs(DENSE, [100, 0, 7]) == 4 * 6 * (100**2 + 7**2) / 2
    assert attended_pairs(DENSE, []) == 0


@pytest.mark.parametrize("options", [{}, {"offset": 2, "head_step": 2}, {"dense_heads": 1, "sink_blocks": 2}])
def test_sparse_and_windowed_layers_count_their_masks(options):
    sparse = SparseAttentionConfig(block=16, local_blocks=2, stride=6, dense_layers=(0, 1), **options)
    types = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    config = DENSE.settings | {"use_sliding_window": True, "sliding_window": 90, "layer_types": types}
    architecture = Qwen2.read(config).architecture(config, sparse)
    pattern, lengths = LocalStride.from_config(sparse), [256, 131, 5]
    layers = [(None, None), (None, 90), (pattern, 90), (pattern, None)]
    pairs = sum(2 * defined_mask(kind, n, 3, window).sum().item() for kind, window in layers for n in lengths)
    assert attended_pairs(architecture, lengths) == pytest.approx(pairs - 4 * 6 * sum(lengths) / 2, rel=1e-12)

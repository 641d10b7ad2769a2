import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from broadloom.config.schema import LoraConfig
from broadloom.plan.estimate.hardware import peak_flops
from broadloom.plan.estimate.work import step_flops
from broadloom.spec.units import declare_units
from tests.plan.jobs import LLAMA_1B, TINY


def test_llama_1b_has_its_known_flops():
    assert step_flops(declare_units(LLAMA_1B), [4096] * 3) / (3 * 4096) == pytest.approx(8.22e9, rel=1e-3)


@pytest.mark.parametrize(("lora", "headless"), [(None, 0), (None, 5), (LoraConfig(rank=4), 0)])
@pytest.mark.slow
def test_products_are_counted_as_torch_counts_them_in_transformers(lora, headless):
    import peft
    import transformers

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=4, attn_implementation="eager", **shape)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 16, dtype=torch.long), logits_to_keep=16 - headless).logits.sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    attention = 12 * config.hidden_size * TINY.layers * 16**2 / 2
    assert step_flops(declare_units(TINY, lora), [16], headless) == products + attention


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA GeForce RTX 5090", 209.5e12),
    ],
)
def test_a_known_device_has_a_peak(name, peak):
    assert peak_flops(name) == peak


@pytest.mark.parametrize("name", ["cpu", "NVIDIA RTX A1000", "NVIDIA L40", "NVIDIA GeForce RTX 4090 Laptop GPU"])
def test_a_similar_name_gives_no_peak(name):
    assert peak_flops(name) is None

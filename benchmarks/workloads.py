"""The model shapes, as Hugging Face `config.json` keys, and the training steps that the benchmarks share."""

from dataclasses import dataclass
from typing import Any


def _llama(hidden: int, layers: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, **rest: Any) -> dict:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": False,
    } | rest


_WIDE_AND_TIED = {"head_dim": 256, "tie_word_embeddings": True}
_GEMMA3 = _WIDE_AND_TIED | {"model_type": "gemma3_text", "sliding_window": 512}
_QWEN3_5 = _WIDE_AND_TIED | {"model_type": "qwen3_5_text", "linear_num_value_heads": 16}
_QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8}

SHAPES = {
    "135m": _llama(576, 30, 1536, 9, 3, 49_152, tie_word_embeddings=True, rope_theta=100_000.0),  # SmolLM2-135M
    "1b": _llama(2048, 16, 8192, 32, 8, 128_256, tie_word_embeddings=True),  # Llama-3.2-1B
    "8b-slice": _llama(4096, 8, 14_336, 32, 8, 128_256),  # 8 layers of Llama-3-8B
    "8b": _llama(4096, 32, 14_336, 32, 8, 128_256),
    "34b": _llama(8192, 48, 22_016, 64, 8, 32_000),  # Code Llama 34B
    "70b": _llama(8192, 80, 28_672, 64, 8, 128_256),
    "mistral-7b": _llama(4096, 32, 14_336, 32, 8, 32_000, model_type="mistral", sliding_window=4096, rope_theta=1e4),
    "gemma-1b": _llama(1152, 26, 6912, 4, 1, 262_144, **_GEMMA3),  # Gemma-3-1B
    "olmo-slice": _llama(4096, 8, 11_008, 32, 32, 100_278, model_type="olmo3"),  # 8 layers of OLMo-3-7B
    "hybrid-slice": _llama(2048, 8, 6144, 8, 2, 32_768, **_QWEN3_5),  # 8 layers of Qwen3.5-2B, with a small vocabulary
    "expert-slice": _llama(2048, 4, 6144, 32, 4, 32_768, **_QWEN3_MOE),  # 4 layers of the next, with a small vocabulary
    "30b-a3b": _llama(2048, 48, 6144, 32, 4, 151_936, **_QWEN3_MOE),  # Qwen3-30B-A3B
    "tiny": _llama(64, 2, 128, 4, 2, 16_384),  # tries a benchmark out on a CPU
}


@dataclass(frozen=True)
class Workload:
    name: str
    sequence_length: int
    batch_size: int
    micro_batch_size: int
    overrides: tuple[str, ...] = ()  # ours alone, not a peer's

    @property
    def architecture(self) -> dict:
        return SHAPES[self.name]

    @property
    def tokens(self) -> int:
        """In a step."""
        return self.sequence_length * self.batch_size


LEFT_TO_THE_PLANNER = ("training.micro_batch_size=null", "training.recompute_layers=null")
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("1b", 4096, 16, 4),
        Workload("8b-slice", 8192, 8, 1),
        Workload("135m", 1024, 60, 60),
        Workload("mistral-7b", 8192, 32, 1, ("optimizer.offload=true",)),
        Workload("gemma-1b", 4096, 16, 4, LEFT_TO_THE_PLANNER),
        Workload("olmo-slice", 8192, 8, 1, LEFT_TO_THE_PLANNER),
        Workload("hybrid-slice", 4096, 16, 4, LEFT_TO_THE_PLANNER),
        Workload("expert-slice", 4096, 16, 4),
        Workload("tiny", 128, 4, 2),
    ]
}

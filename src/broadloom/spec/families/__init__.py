"""The native families. Each is one short file that turns a config.json into blocks, and one entry here."""

from broadloom.spec.families.base import Family
from broadloom.spec.families.gemma import Gemma2, Gemma3
from broadloom.spec.families.gemma4 import Gemma4, Gemma4Unified
from broadloom.spec.families.glm import Glm4Moe
from broadloom.spec.families.gpt_oss import GptOss
from broadloom.spec.families.granite import Granite
from broadloom.spec.families.llama import Llama, Mistral
from broadloom.spec.families.ministral import Ministral, Ministral3
from broadloom.spec.families.mixtral import Mixtral
from broadloom.spec.families.olmo import Olmo2, Olmo3
from broadloom.spec.families.phi import Phi3
from broadloom.spec.families.qwen import Qwen2, Qwen3
from broadloom.spec.families.qwen3_5 import Qwen35
from broadloom.spec.families.qwen_moe import Qwen3Moe, Qwen3Next, Qwen35Moe
from broadloom.spec.families.smollm import SmolLM3
from broadloom.spec.families.starcoder2 import Starcoder2

FAMILIES: dict[str, type[Family]] = {
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "glm4_moe": Glm4Moe,
    "gpt_oss": GptOss,
    "granite": Granite,
    "llama": Llama,
    "ministral": Ministral,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "smollm3": SmolLM3,
    "starcoder2": Starcoder2,
}

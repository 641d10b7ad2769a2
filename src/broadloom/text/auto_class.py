"""Makes transformers' AutoTokenizer read an export's tokenizer.json as it is written.

For some model types it ignores the class that the folder names, and rebuilds Qwen's tokenizer around the vocabulary.
Only an `auto_map` stops that. The class that the map names is loaded only under `trust_remote_code=True`.
"""

from pathlib import Path
from typing import Any

from broadloom.config.jsonfile import json_text, read_json

_FORCED_TYPES = ("qwen2", "qwen3_5", "qwen4")  # and the types whose names start so
_TOKENIZER_BYTES = 2**30
_CLASS = '''"""The tokenizer exactly as tokenizer.json describes it."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def pin_auto_class(folder: Path, model_type: str) -> None:
    if not model_type.startswith(_FORCED_TYPES) or _is_qwens(read_json(folder / "tokenizer.json", _TOKENIZER_BYTES)):
        return
    (folder / "tokenization_plain.py").write_text(_CLASS)
    path, auto_map = folder / "tokenizer_config.json", {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
    path.write_text(json_text(read_json(path) | {"auto_map": auto_map}))


def _is_qwens(definition: dict[str, Any]) -> bool:
    """Qwen's tokenizers compose characters, and split text with a pattern that takes one digit at a time."""
    first, *_ = (definition.get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    pattern = first.get("pattern", {}).get("Regex", "")
    return definition.get("normalizer") == {"type": "NFC"} and pattern.startswith("(?i:'s|") and r"|\p{N}|" in pattern

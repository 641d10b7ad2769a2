"""The model card of an export: how the model was trained, and how to load and upload it."""

import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from broadloom.checkpoint.files import write_text
from broadloom.checkpoint.manifest import Manifest
from broadloom.config.hub import is_hub_name

CARD = "README.md"
UPLOAD = "hf upload YOUR_NAME/MODEL_NAME"
_SEAL = "<!-- Broadloom replaces this card at the next export, unless you edit it. Checksum: "

_TEXT = """---
{metadata}---

# A model trained with Broadloom

These are the weights after step {step:,}. They were trained as follows.

```yaml
{training}```

To use them:

```python
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained("YOUR_NAME/MODEL_NAME")
tokenizer = transformers.AutoTokenizer.from_pretrained("YOUR_NAME/MODEL_NAME")
```

Before you share them, say here what the model is for, where it fails and what its licence is. Then, in this folder:

```sh
{upload} .
```

"""


def write_card(folder: Path, manifest: Manifest) -> None:
    """A card is made to be published, so it holds no path. Of a local file or model it gives only the last name."""
    setup = manifest.setup
    config, model = setup.config, setup.model
    base, sources = model.get("pretrained"), [source["path"] for source in config.get("data", {}).get("train", [])]
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "base_model": base if base and "/" in base and is_hub_name(base) else None,
        "datasets": [source.removeprefix("hf:") for source in sources if source.startswith("hf:")],
        "tags": ["broadloom", config.get("objective")],
    }
    training = {
        "objective": config.get("objective"),
        "started_from": metadata["base_model"] or (PurePosixPath(base).name if base else "random weights"),
        "data": [PurePosixPath(source).name for source in sources],
        "steps": setup.steps,
        "batch_size": config.get("training", {}).get("batch_size"),
        "sequence_length": config.get("data", {}).get("sequence_length"),
        "precision": setup.precision,
        "optimizer": config.get("optimizer"),
        "lora": model.get("lora"),
        "validation_loss": manifest.validation_loss,
    }
    text = _TEXT.format(metadata=_yaml(metadata), step=manifest.step, training=_yaml(training), upload=UPLOAD)
    write_text(folder / CARD, text + _seal(text.encode()))


def is_untouched(card: Path) -> bool:
    """Whether this card is one of ours that nobody has edited."""
    text, seal, rest = card.read_bytes().rpartition(_SEAL.encode()) if card.is_file() else (b"", b"", b"")
    return seal + rest == _seal(text).encode()


def _seal(text: bytes) -> str:
    return f"{_SEAL}{zlib.crc32(text):08x} -->\n"


def _yaml(values: dict[str, Any]) -> str:
    def given(section: dict[str, Any]) -> dict[str, Any]:
        return {k: given(v) if isinstance(v, dict) else v for k, v in section.items() if v not in (None, [])}

    return yaml.safe_dump(given(values), sort_keys=False, allow_unicode=True)

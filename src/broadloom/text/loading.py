"""From a config's `model` section to its tokenizer."""

import os
from dataclasses import replace
from pathlib import Path

from broadloom.config.adapters import read_adapter
from broadloom.config.hub import is_adapter_folder, model_folder
from broadloom.config.schema import ModelConfig
from broadloom.errors import BroadloomError, ConfigError
from broadloom.text.files import TokenizerFiles, byte_files, read_files, read_template, read_text, special_token
from broadloom.text.tokenizer import Tokenizer


def load_tokenizer(model: ModelConfig, declared: bool = True) -> Tokenizer:
    """`declared` adds the tokens that a model declares outside its tokenizer.json."""
    files = _find_files(model.tokenizer or model.pretrained or "bytes")
    if not all(model.special_tokens):
        raise ConfigError("model.special_tokens", "a token can't be empty.")
    files = replace(files, added=(*(files.added if declared else ()), *map(special_token, model.special_tokens)))
    if model.chat_template is not None:
        files = replace(files, template=_find_template(model.chat_template))
    return Tokenizer(files)


def _find_files(name: str) -> TokenizerFiles:
    if name == "bytes":
        return byte_files()
    path = Path(name).expanduser()
    if path.is_dir() and (path / "tokenizer.json").is_file():
        path /= "tokenizer.json"
    if path.is_file() or (path.suffix == ".json" and not path.exists()):
        return read_files(path)
    path = model_folder(name, weights=False) / "tokenizer.json"
    if not path.is_file() and is_adapter_folder(path.parent):
        return _find_files(read_adapter(path.parent).require_base())
    if not path.is_file():
        raise BroadloomError(
            f"{name} has no tokenizer.json. Set model.tokenizer to one, or to `bytes`. To convert an older tokenizer, "
            "load it with transformers' AutoTokenizer and call save_pretrained."
        )
    return read_files(path)


def _find_template(name: str) -> str:
    if "{{" in name or "{%" in name:
        return name
    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on text that is too long for a name)
        template = read_template(path.parent) if path.name == "tokenizer_config.json" else read_text(path)
    elif path.suffix in (".jinja", ".jinja2", ".j2", ".json", ".txt") or len(name.split()) != 1:
        raise ConfigError("model.chat_template", f"{name[:200]!r} is neither a Jinja template nor an existing file.")
    else:
        template = read_template(path if (path / "tokenizer.json").is_file() else model_folder(name, weights=False))
    if not template:
        raise ConfigError("model.chat_template", f"{name} holds no chat template. Name a chat-tuned model.")
    return template

"""What a model's folder says about its tokenizer."""

import json
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import tokenizers

from broadloom.config.hub import SENTENCEPIECE
from broadloom.config.jsonfile import read_json
from broadloom.errors import BroadloomError

TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
BYTE_TOKENS = ("<|endoftext|>", *CHATML_TOKENS)


@dataclass(frozen=True)
class TokenizerFiles:
    name: str  # for messages
    definition: bytes = field(repr=False)  # tokenizer.json
    roles: dict[str, str] = field(default_factory=dict)  # such as {"eos_token": "</s>"}
    template: str | None = field(default=None, repr=False)
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    sentencepiece: bytes | None = field(default=None, repr=False)  # tokenizer.model, which is only passed on
    added: tuple[dict[str, Any], ...] = ()  # tokens that tokenizer.json may lack, as `AddedToken` takes them

    def parse(self) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer.from_str(self.definition.decode("utf-8-sig"))
        except Exception as error:  # the library raises plain Exception
            raise BroadloomError(
                f"{self.name} is not a tokenizer.json that can be read: {error}. "
                "Save the tokenizer again with transformers or tokenizers."
            ) from None


def built_in_template(name: str) -> str:
    return (files("broadloom.text") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def byte_files() -> TokenizerFiles:
    """A byte-level BPE with no merges, in which a byte's id is its value."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    # Written out, because the library's own serialisation changes with its version, and the fingerprint would too.
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 256 + rank, "content": token, **flags} for rank, token in enumerate(BYTE_TOKENS)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": alphabet, "merges": []},
    }
    return TokenizerFiles(
        "bytes", json.dumps(definition).encode(), {"eos_token": BYTE_TOKENS[0]}, built_in_template("chatml")
    )


def read_files(path: Path) -> TokenizerFiles:
    """Read a tokenizer's file. Under its usual name, the settings beside it belong to it."""
    definition = _read_bytes(path)
    if path.name != "tokenizer.json":
        return TokenizerFiles(str(path), definition)
    folder = path.parent
    settings = _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")
    tokens = {role: settings.get(role) for role in TOKEN_ROLES}
    tokens = {role: token.get("content") if isinstance(token, dict) else token for role, token in tokens.items()}
    roles = {role: token for role, token in tokens.items() if token and isinstance(token, str)}
    ids = {key: value for key, value in _read_object(folder / "config.json").items() if key.endswith("os_token_id")}
    generation = ids | _read_object(folder / "generation_config.json")
    sentencepiece = _read_bytes(folder / SENTENCEPIECE) if (folder / SENTENCEPIECE).is_file() else None
    added = _added(folder, settings)
    return TokenizerFiles(str(path), definition, roles, read_template(folder), generation, sentencepiece, added)


def special_token(content: str) -> dict[str, Any]:
    return {"content": content, "special": True, "normalized": False}


def _added(folder: Path, settings: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """In the order in which transformers adds them."""
    try:
        numbered = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
        older = {int(id): {"content": text} for text, id in _read_object(folder / "added_tokens.json").items()}
        listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        tokens = [token for _, token in sorted((numbered or older).items())]
        tokens += [settings[role] for role in ("bos_token", "eos_token") if settings.get(role)]
        tokens += listed.values() if isinstance(listed, dict) else listed
        added: dict[str, dict[str, Any]] = {}
        for token in tokens:
            given = special_token(token) if isinstance(token, str) else token
            flags = {flag: bool(given[flag]) for flag in TOKEN_FLAGS if flag in given}
            added.setdefault(str(given["content"]), {"content": str(given["content"]), **flags})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise BroadloomError(
            f"{folder / 'tokenizer_config.json'}: its added tokens are damaged. Save it again."
        ) from None
    return tuple(added.values())


def read_template(folder: Path) -> str | None:
    """A folder's chat template. A separate one for tool use is folded in, so that there is only ever one."""
    path = folder / "tokenizer_config.json"
    stored = _read_object(path).get("chat_template") or []
    try:
        named = {"default": stored} if isinstance(stored, str) else {item["name"]: item["template"] for item in stored}
    except (KeyError, TypeError):
        raise BroadloomError(f"{path}: chat_template must be a string or a list of named templates.") from None
    for name, file in [("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")]:
        if (folder / file).is_file():
            named[name] = read_text(folder / file)
    if "default" in named and "tool_use" in named:
        return f"{{% if tools %}}\n{named['tool_use']}{{% else %}}\n{named['default']}{{% endif %}}"
    return named.get("default")


def read_text(path: Path) -> str:
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BroadloomError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BroadloomError(f"Can't read {path}: {error.strerror}.") from None


def _read_object(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}

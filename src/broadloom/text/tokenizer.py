"""A tokenizer.json, used exactly as it is written, with the tokens that end documents and turns."""

import hashlib
import itertools
import json
import logging
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from broadloom.chat.messages import Conversation, Rendering, Span, UnusableChat
from broadloom.chat.sandbox import ChatTemplate, TemplateSettings
from broadloom.config.hub import SENTENCEPIECE
from broadloom.errors import BroadloomError
from broadloom.text.files import BYTE_TOKENS, CHATML_TOKENS, TokenizerFiles, built_in_template, byte_files

logger = logging.getLogger(__name__)

USUAL_END_TOKEN = re.compile(r"<\|end_?of_?text\|>|</s>|<\|?(eos|eod|eot|end)\|?>|\[eos\]", re.IGNORECASE)
BYTE_TOKEN = re.compile("|".join(map(re.escape, BYTE_TOKENS)))


class Tokenizer:
    def __init__(self, files: TokenizerFiles) -> None:
        self._backend: Any = files.parse()
        self._files = _with_added_tokens(files, self._backend)
        self.is_extended = self._files is not files  # by tokens that its tokenizer.json lacks
        files = self._files
        self._backend.no_truncation()
        self._backend.no_padding()
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None  # random merges would make a cache differ from run to run
        self._is_bytes = files.definition == byte_files().definition
        self._special = {id: t.content for id, t in self._backend.get_added_tokens_decoder().items() if t.special}
        self.vocab_size: int = max(self._backend.get_vocab().values(), default=-1) + 1
        self._listed_stops = self._generation_ids("eos_token_id")
        self.end_token = self._find_end_token()
        self.stop_tokens = tuple(dict.fromkeys([self.end_token, *self._listed_stops]))
        self._roles = files.roles | {"eos_token": str(self._backend.id_to_token(self.end_token))}
        self.start_tokens, self.closing_tokens = self._find_frame()

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[TokenizerFiles]]:
        return Tokenizer, (self._files,)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes how text or chats are encoded, but not with the files' place."""
        settings = json.dumps([self._roles, self.stop_tokens, self._template], sort_keys=True)
        return hashlib.sha256(self._files.definition + settings.encode()).hexdigest()

    @property
    def has_chat_template(self) -> bool:
        """False for a base model, whose chats are rendered with a built-in template."""
        return self._files.template is not None

    @property
    def writes_date(self) -> bool:
        """Whether a chat's tokens depend on the day."""
        return "strftime_now" in self._template

    @cached_property
    def longest_token(self) -> int:
        """In characters, or more."""
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def chat(self) -> ChatTemplate:
        if not self.has_chat_template:
            logger.info(
                "The tokenizer has no chat template, so chats use the built-in %s one. Set model.chat_template for "
                "another.",
                "ChatML" if self._has_chatml else "plain-text",
            )
        added = tuple(token.content for token in self._backend.get_added_tokens_decoder().values())
        stops = tuple(self._backend.id_to_token(id) for id in self.stop_tokens)
        chat = ChatTemplate(TemplateSettings(self._template, tuple(self._roles.items()), added, stops, datetime.now()))
        if chat.turn_end is None:
            logger.warning(
                "The chat template ends no turn with a special token, so a model would never stop. %s is added after "
                "the last answer of each chat. Better: end turns with {{ eos_token }}, or list the template's own "
                "markers in model.special_tokens.",
                self._roles["eos_token"],
            )
        return chat

    def chat_tokens(self) -> list[int]:
        """The added tokens that the chat template writes around turns."""
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        added = self._backend.get_added_tokens_decoder()
        ids = [self.stops(chat=True)[0]]
        with suppress(UnusableChat):  # a template may take only one round
            ids += self.encode_chat(Conversation(turns))
        return [id for id in dict.fromkeys(ids) if id in added]

    def stops(self, chat: bool) -> tuple[int, ...]:
        """The tokens that end generation. In a chat, the one that ends a turn comes first."""
        if not chat or self.chat.turn_end is None:
            return self.stop_tokens
        return tuple(dict.fromkeys([self._backend.token_to_id(self.chat.turn_end), *self.stop_tokens]))

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds the tokenizer's own, such as BOS. The end token is never added."""
        ids = _encode_batch(self._backend.encode_batch_fast, [text])[0].ids
        return [*self.start_tokens, *ids] if special_tokens else ids

    def encode_chat(self, conversation: Conversation) -> list[int]:
        """The prompt for the assistant's next turn. The template alone decides on BOS."""
        return self.encode(self.chat.prompt(conversation), special_tokens=False)

    def encode_documents(self, texts: Sequence[str]) -> list[NDArray[np.uint32]]:
        """Each text with the tokenizer's own special tokens and one end token."""
        if self._are_plain_bytes(texts):
            end = np.array([self.end_token], np.uint32)
            return [np.concatenate([np.frombuffer(_utf8(text), np.uint8), end]) for text in texts]
        start, closing = self.start_tokens, self.closing_tokens
        encodings = _encode_batch(self._backend.encode_batch_fast, texts)
        return [np.array(start + encoding.ids + closing, np.uint32) for encoding in encodings]

    def encode_spans(self, renderings: Sequence[Rendering]) -> list[tuple[NDArray[np.uint32], list[Span]]]:
        """Each text with no tokens added, and its spans in tokens. A token that straddles a border is inside."""
        texts = [rendering.text for rendering in renderings]
        if self._are_plain_bytes(texts):
            return [_byte_spans(rendering) for rendering in renderings]
        return [
            (np.array(encoding.ids, np.uint32), [_token_span(encoding, span) for span in rendering.spans])
            for encoding, rendering in zip(_encode_batch(self._backend.encode_batch, texts), renderings, strict=True)
        ]

    def decode(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        """Special tokens are shown."""
        array = np.asarray(ids, np.int64)
        if self._is_bytes and (array < 256).all():
            return array.astype(np.uint8).tobytes().decode(errors="replace")
        return self._backend.decode(array.tolist(), skip_special_tokens=False)

    def config_ids(self, chat: bool) -> dict[str, int | list[int] | None]:
        """The entries of a config.json that must agree with the tokenizer."""
        stops = self.stops(chat)
        starts = [self._role_id("bos_token"), *self.start_tokens, *self._generation_ids("bos_token_id")]
        return {
            "bos_token_id": next((id for id in starts if id is not None), None),
            "eos_token_id": stops[0] if len(stops) == 1 else list(stops),
        }

    def save(self, folder: Path, chat: bool) -> None:
        """Write what transformers needs to encode as we do, and to stop. `chat`: the model was tuned on chats."""
        roles = dict(self._roles)
        if chat and "eos_token" not in self._template:  # otherwise a new eos_token would change the rendering
            roles["eos_token"] = self._backend.id_to_token(self.stops(chat)[0])
        # A family's own class would rebuild the tokenizer from its vocabulary, and encode differently from the file.
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **roles,
        }
        padding = self._role_id("pad_token")
        generation = {key: value for key, value in self._files.generation.items() if key != "_from_model_config"}
        generation |= {**self.config_ids(chat), "pad_token_id": self.end_token if padding is None else padding}

        folder.mkdir(parents=True, exist_ok=True)
        if self._files.sentencepiece is not None:
            # llama.cpp reads this file instead of tokenizer.json, and finds the added tokens in the settings.
            (folder / SENTENCEPIECE).write_bytes(self._files.sentencepiece)
            added = json.loads(self._files.definition).get("added_tokens", [])
            settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
        (folder / "tokenizer.json").write_bytes(self._files.definition.removeprefix(b"\xef\xbb\xbf"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
        if chat or self.has_chat_template:
            (folder / "chat_template.jinja").write_bytes(self._template.encode())

    def _are_plain_bytes(self, texts: Sequence[str]) -> bool:
        """Whether UTF-8 is all that there is to do, which is far faster than the library."""
        return self._is_bytes and not any(map(BYTE_TOKEN.search, texts))

    @property
    def _has_chatml(self) -> bool:
        return set(CHATML_TOKENS) <= set(self._special.values())

    @cached_property
    def _template(self) -> str:
        if self._files.template is not None:
            return self._files.template
        start = self._files.roles.get("bos_token")
        adds_start = start is not None and self.start_tokens == [self._backend.token_to_id(start)]
        return "{{- bos_token }}\n" * adds_start + built_in_template("chatml" if self._has_chatml else "plain")

    def _role_id(self, role: str) -> int | None:
        token = self._files.roles.get(role)
        return None if token is None else self._backend.token_to_id(token)

    def _generation_ids(self, key: str) -> list[int]:
        value = self._files.generation.get(key)
        ids = value if isinstance(value, list) else [value]
        return [id for id in ids if isinstance(id, int) and 0 <= id < self.vocab_size and self._backend.id_to_token(id)]

    def _find_end_token(self) -> int:
        usual = [id for id, token in sorted(self._special.items()) if USUAL_END_TOKEN.fullmatch(token)]
        for id in [self._role_id("eos_token"), *self._listed_stops, *usual]:
            if id is not None:
                return id
        raise BroadloomError(
            f"{self._files.name} has no end token. Name one as eos_token in a tokenizer_config.json beside it, "
            'or add one with `model.special_tokens: ["<|endoftext|>"]`.'
        )

    def _find_frame(self) -> tuple[list[int], list[int]]:
        """The tokens before a document's text and after it. Some tokenizers add the end token themselves."""
        framed = self._backend.encode(self._backend.id_to_token(self.end_token))
        inside = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
        before, after = framed.ids[: inside[0]], framed.ids[inside[-1] + 1 :]
        return before, after if after[-1:] == [self.end_token] else [*after, self.end_token]


def _with_added_tokens(files: TokenizerFiles, backend: Any) -> TokenizerFiles:
    """Gives the tokens that the file lacks the next ids, as transformers does. A file that has them all is kept."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    new = [tokenizers.AddedToken(**token) for token in files.added if token["content"] not in present]
    if not new:
        return files
    backend.add_tokens(new)
    return replace(files, definition=backend.to_str(pretty=True).encode())


def _encode_batch(encode: Callable[..., Any], texts: Sequence[str]) -> list[tokenizers.Encoding]:
    try:
        return encode(list(texts), add_special_tokens=False)
    except Exception as error:  # the library raises plain Exception, and an opaque TypeError for broken text
        for text in texts:
            _utf8(text)
        raise BroadloomError(f"The tokenizer can't encode this text: {error}.") from None


def _token_span(encoding: Any, span: Span) -> Span:
    """Bisection spares building a Python tuple for each token's offsets."""
    tokens = range(len(encoding))
    first = bisect_right(tokens, span[0], key=lambda token: encoding.token_to_chars(token)[1])
    return first, bisect_left(tokens, span[1], key=lambda token: encoding.token_to_chars(token)[0])


def _byte_spans(rendering: Rendering) -> tuple[NDArray[np.uint32], list[Span]]:
    text, borders = rendering.text, [0, *itertools.chain.from_iterable(rendering.spans)]
    ids = np.frombuffer(_utf8(text), np.uint8).astype(np.uint32)
    offsets = list(itertools.accumulate(len(text[start:stop].encode()) for start, stop in itertools.pairwise(borders)))
    return ids, list(zip(offsets[::2], offsets[1::2], strict=True))


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        nearby = text[max(0, error.start - 30) : error.end + 10]
        raise BroadloomError(f"The text {nearby!a} holds half of a character. Save it as valid UTF-8.") from None

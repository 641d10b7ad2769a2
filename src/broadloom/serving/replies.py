"""Answers in OpenAI's forms, whole or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from broadloom.generation.sampling import Sample, Score
from broadloom.generation.transcript import LONGEST_CHARACTER, UNFINISHED, Transcript
from broadloom.serving.requests import Chat, Completion
from broadloom.serving.worker import Piece
from broadloom.text import Tokenizer

Json = dict[str, Any]
REASONS = {None: None, "stop_token": "stop", "stop_text": "stop", "max_new_tokens": "length", "context": "length"}
NAMELESS = "token_id:"


def token_names(tokenizer: Tokenizer) -> Callable[[int], str]:
    """A token's text. One that is only part of a character is called by its id, so that no two share a name."""
    before = len(tokenizer.decode([tokenizer.end_token]))  # some tokenizers drop the space at the start of a text

    @cache
    def name(token: int) -> str:
        text = tokenizer.decode([tokenizer.end_token, token])[before:]
        return text if text and UNFINISHED not in text else f"{NAMELESS}{token}"

    return name


class Reply(ABC):
    PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(
        self, request: Completion | Chat, model: str, samples: list[Sample], name: Callable[[int], str]
    ) -> None:
        self._samples, self._name, self._each = samples, name, request.n
        self._header = {"id": f"{self.PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._new_tokens = 0

    def whole(self, pieces: Iterable[Piece]) -> Json:
        parts: list[list[Piece]] = [[] for _ in self._samples]
        for piece in pieces:
            parts[piece.choice].append(piece)
        joined = (
            Piece(choice, "".join(one.text for one in own), range(own[-1].tokens.stop), own[-1].finish)
            for choice, own in enumerate(parts)
        )
        choices = [self._choice(piece, streamed=False) for piece in joined]
        return self._header | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def chunk(self, piece: Piece) -> Json:
        return self._header | {"object": self.CHUNK, "choices": [self._choice(piece, streamed=True)]}

    def usage_chunk(self) -> Json:
        return self._header | {"object": self.CHUNK, "choices": [], "usage": self._usage()}

    def _choice(self, piece: Piece, streamed: bool) -> Json:
        sample = self._samples[piece.choice]
        self._new_tokens += len(piece.tokens)
        scored = [] if sample.alternatives is None else [(sample.tokens[i], sample.scores[i]) for i in piece.tokens]
        return {"index": piece.choice, **self._content(piece, scored, streamed), "finish_reason": REASONS[piece.finish]}

    @abstractmethod
    def _content(self, piece: Piece, scored: list[tuple[int, Score]], streamed: bool) -> Json: ...

    def _usage(self) -> Json:
        read = sum(len(sample.prompt) for sample in self._samples[:: self._each])
        return {"prompt_tokens": read, "completion_tokens": self._new_tokens, "total_tokens": read + self._new_tokens}


class ChatReply(Reply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, piece: Piece, scored: list[tuple[int, Score]], streamed: bool) -> Json:
        message = {"content": piece.text} | ({} if piece.tokens.start else {"role": "assistant"})
        entries = [
            self._entry(token, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.alternatives]}
            for token, score in scored
        ]
        return {"delta" if streamed else "message": message, "logprobs": {"content": entries} if entries else None}

    def _entry(self, token: int, logprob: float) -> Json:
        name = self._name(token)
        return {"token": name, "logprob": logprob, "bytes": None if name.startswith(NAMELESS) else list(name.encode())}


class CompletionReply(Reply):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, request: Completion, model: str, samples: list[Sample], name: Callable[[int], str], tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, model, samples, name)
        self._request, self._prompts, self._tokenizer = request, request.prompts, tokenizer
        self._so_far: dict[int, tuple[int, Transcript]] = {}  # each choice's echo, in characters, and its new text

    def _choice(self, piece: Piece, streamed: bool) -> Json:
        if self._request.max_tokens == 0:  # a prefill always draws one token
            piece = Piece(piece.choice, "", range(0), "max_new_tokens")
        return super()._choice(piece, streamed)

    def _content(self, piece: Piece, scored: list[tuple[int, Score]], streamed: bool) -> Json:
        sample, prompt = self._samples[piece.choice], self._prompts[piece.choice // self._each]
        echoes = self._request.echo and not piece.tokens.start
        echo = "" if not echoes else prompt if isinstance(prompt, str) else self._tokenizer.decode(sample.prompt)
        if sample.alternatives is None:
            return {"text": echo + piece.text, "logprobs": None}

        if not piece.tokens.start:
            self._so_far[piece.choice] = (
                len(echo),
                Transcript(self._tokenizer, sample.prompt[-LONGEST_CHARACTER:].tolist(), ()),
            )
        offsets = _offsets(*self._so_far[piece.choice], [token for token, _ in scored])
        entries: list[tuple[int, Score | None]] = [*scored]
        if echoes:
            tokens, unseen = sample.prompt.tolist(), len(self._tokenizer.start_tokens) if isinstance(prompt, str) else 0
            entries[:0] = zip(tokens, [None, *sample.target_scores], strict=False)
            offsets[:0] = [0] * unseen + _offsets(0, Transcript(self._tokenizer, [], ()), tokens[unseen:])
        logprobs = {
            "tokens": [self._name(token) for token, _ in entries],
            "token_logprobs": [score and score.logprob for _, score in entries],
            "top_logprobs": [score and self._top(token, score) for token, score in entries],
            "text_offset": offsets,
        }
        return {"text": echo + piece.text, "logprobs": logprobs}

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The token itself is always among them."""
        top: dict[str, float] = {}
        for other, logprob in [*score.alternatives, (token, score.logprob)]:
            top.setdefault(self._name(other), logprob)
        return top


def _offsets(start: int, transcript: Transcript, tokens: Sequence[int]) -> list[int]:
    offsets = []
    for token in tokens:
        offsets.append(start + len(transcript.text))
        transcript.add(token)
    return offsets

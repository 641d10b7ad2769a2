"""OpenAI's completion and chat routes, on Starlette."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from broadloom.errors import BroadloomError
from broadloom.generation.generator import Generator
from broadloom.generation.sampling import Sample
from broadloom.serving.replies import ChatReply, CompletionReply, Json, Reply, token_names
from broadloom.serving.requests import MAX_CHOICES, ApiError, Chat, Completion, Detokenize, Tokenize
from broadloom.serving.worker import Piece, Submission, Worker

COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is whatever the context leaves
MAX_LOGPROBS = 2**22  # in one answer, with the alternatives
ENCODED_AT_ONCE = 2  # requests. Each chat that is rendered at the same time takes a process
SHUTDOWN_SECONDS = 5  # for running requests to end


@dataclass(frozen=True)
class Limits:
    batch_size: int  # samples that run at once
    queue: int  # samples that may wait besides
    body_bytes: int
    cache_bytes: int | None = None


class Server:
    def __init__(self, generator: Generator, name: str, limits: Limits, api_key: str | None = None) -> None:
        self._generator, self._tokenizer, self._name = generator, generator.tokenizer, name
        self._limits, self._key, self._token_name = limits, api_key, token_names(generator.tokenizer)
        self._started = int(time.time())
        self._encoding = asyncio.Semaphore(ENCODED_AT_ONCE)
        self._watchers: set[asyncio.Task[None]] = set()
        routes: list[tuple[str, str, Callable[[Request], Awaitable[Response]]]] = [
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._model),
            ("POST", "/v1/completions", partial(self._generate, Completion)),
            ("POST", "/v1/chat/completions", partial(self._generate, Chat)),
            ("GET", "/tokenizer_info", self._tokenizer_info),
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
        ]
        guarded = [Route(path, partial(self._guard, answer), methods=[method]) for method, path, answer in routes]
        self.app = Starlette(
            routes=[Route("/health", self._health), *guarded],
            exception_handlers=dict.fromkeys([ApiError, BroadloomError, HTTPException, ClientDisconnect, 500], _refuse),
            lifespan=self._lifespan,
        )

    def web_server(self) -> uvicorn.Server:
        """Its `run` takes listening sockets, and ends at a signal or once `should_exit` is set."""
        config = uvicorn.Config(self.app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS, ws="none")
        return uvicorn.Server(config)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        self._worker = Worker(self._generator, self._limits.batch_size, self._limits.queue, self._limits.cache_bytes)
        try:
            yield
        finally:
            self._worker.stop()

    async def _guard(self, answer: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self._key.encode())):
            raise ApiError(401, "Send this server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        return await answer(request)

    async def _health(self, _: Request) -> Response:
        return _json({"status": "ok", "samples": self._worker.load, "cache_bytes": self._worker.cache_bytes})

    async def _models(self, _: Request) -> Response:
        return _json({"object": "list", "data": [self._card()]})

    async def _model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return _json(self._card())

    async def _tokenizer_info(self, _: Request) -> Response:
        start, end = self._tokenizer.start_tokens[:1], [self._tokenizer.end_token]
        return _json({"eos_token": self._tokenizer.decode(end), "bos_token": self._tokenizer.decode(start) or None})

    async def _tokenize(self, request: Request) -> Response:
        body = Tokenize.parse(await self._body(request))
        tokens = await run_in_threadpool(self._tokenizer.encode, body.prompt, body.add_special_tokens)
        return _json({"tokens": tokens, "count": len(tokens)})

    async def _detokenize(self, request: Request) -> Response:
        tokens = Detokenize.parse(await self._body(request)).tokens
        if not all(0 <= token < self._tokenizer.vocab_size for token in tokens):
            raise ApiError(400, f"Token ids run from 0 to {self._tokenizer.vocab_size - 1}.", "tokens", "invalid_value")
        return _json({"prompt": await run_in_threadpool(self._tokenizer.decode, tokens)})

    async def _generate(self, kind: type[Completion | Chat], request: Request) -> Response:
        body = kind.parse(await self._body(request))
        self._check_name(body.model)
        async with self._encoding:
            samples = await run_in_threadpool(self._samples, body)
        shared = self._name, samples, self._token_name
        reply = ChatReply(body, *shared) if isinstance(body, Chat) else CompletionReply(body, *shared, self._tokenizer)
        pieces = self._submit(samples, request)
        if body.stream:
            events = _events(reply, pieces, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        gathered = [piece async for some in pieces for piece in some]
        return await run_in_threadpool(lambda: _json(reply.whole(gathered)))

    def _submit(self, samples: list[Sample], request: Request) -> AsyncIterator[list[Piece]]:
        """Queue the samples for as long as the client stays."""
        news: asyncio.Queue[list[Piece] | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(item: list[Piece] | Exception) -> None:
            loop.call_soon_threadsafe(news.put_nowait, item)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":  # which also follows a complete answer
                pass
            self._worker.cancel(submission)
            news.put_nowait(RuntimeError("The client left."))

        submission = Submission(samples, deliver)
        if not self._worker.submit(submission):
            message = f"The server is full: it holds up to {self._worker.capacity:,} samples. Try again shortly."
            raise ApiError(429, message, code="queue_full")
        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        return _until_finished(news, len(samples))

    def _samples(self, body: Completion | Chat) -> list[Sample]:
        prompts, most, limit = body.prompts, min(MAX_CHOICES, self._worker.capacity), self._generator.max_positions
        if len(prompts) * body.n > most:
            message = (
                f"This asks for {len(prompts) * body.n:,} choices, and the limit is {most}. Send several requests."
            )
            raise ApiError(400, message, "n" if body.n > 1 else "prompt", "invalid_value")
        for name in body.chat_template_kwargs if isinstance(body, Chat) else ():
            if not self._tokenizer.chat.mentions(name):
                message = f"This model's chat template has no variable {name[:100]!r}."
                raise ApiError(400, message, "chat_template_kwargs", "unsupported_parameter")
        default = limit if isinstance(body, Chat) else COMPLETION_TOKENS
        wanted = default if body.max_tokens is None else max(1, body.max_tokens)
        samples = self._generator.samples(prompts, body.sampling(wanted), body.n)
        if body.max_tokens and (room := min(sample.budget for sample in samples)) < wanted:
            message = f"The model's context of {limit:,} tokens leaves room for {room:,} new ones, not {wanted:,}."
            raise ApiError(400, f"{message} Lower `max_tokens`.", "max_tokens", "context_length_exceeded")

        echoes = isinstance(body, Completion) and body.echo
        if body.alternatives is not None:
            count = (1 + body.alternatives) * sum(sample.budget + echoes * len(sample.prompt) for sample in samples)
            if count > MAX_LOGPROBS:
                message = f"This asks for up to {count:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}."
                raise ApiError(400, f"{message} Lower `max_tokens`, `n` or their number.", "logprobs", "invalid_value")
            for sample in samples:
                sample.alternatives, sample.targets = body.alternatives, np.roll(sample.prompt, -1) if echoes else None
        return samples

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        async for block in request.stream():
            body += block
            if len(body) > self._limits.body_bytes:
                message = f"The body is over this server's limit of {self._limits.body_bytes:,} bytes."
                raise ApiError(413, message, code="request_too_large")
        return bytes(body)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(404, f"This server has only the model `{self._name}`.", "model", "model_not_found")

    def _card(self) -> Json:
        limits = asdict(self._limits) | {"choices": min(MAX_CHOICES, self._worker.capacity)}
        card = {"id": self._name, "object": "model", "created": self._started, "owned_by": "broadloom"}
        return card | {"max_model_len": self._generator.max_positions, "limits": limits}


async def _until_finished(news: asyncio.Queue[list[Piece] | Exception], count: int) -> AsyncIterator[list[Piece]]:
    while count:
        pieces = await news.get()
        if isinstance(pieces, Exception):
            raise ApiError(500, str(pieces))
        count -= sum(piece.finish is not None for piece in pieces)
        yield pieces


async def _events(reply: Reply, news: AsyncIterator[list[Piece]], usage: bool) -> AsyncIterator[str]:
    def event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"

    try:
        async for pieces in news:
            yield "".join(event(reply.chunk(piece)) for piece in pieces)
            await asyncio.sleep(0)  # with news waiting, nothing else would get a turn
        if usage:
            yield event(reply.usage_chunk())
    except ApiError as error:  # the status has been sent
        yield event(error.body)
    yield "data: [DONE]\n\n"


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, BroadloomError | ClientDisconnect):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed. Its log says why.")
    return _json(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)

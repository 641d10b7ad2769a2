"""The bodies of OpenAI's completion and chat requests, and its form for errors. What isn't honoured is refused."""

import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from broadloom.errors import suggestion
from broadloom.generation.prompts import Prompt
from broadloom.generation.sampling import MAX_ALTERNATIVES, Sampling
from broadloom.text import Conversation

MAX_CHOICES = 256  # prompts times n
MAX_STOPS, LONGEST_STOP = 16, 128
# Clients often send these, with the value that asks for nothing.
NEUTRAL = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "store": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
}

Ids = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if value is not None and value != NEUTRAL.get(key)}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
        if not first["loc"]:
            raise ApiError(400, f"The body must be one JSON object. {first['msg']}.")
        param, place = str(first["loc"][0])[:100], ".".join(map(str, first["loc"]))[:100]
        if first["type"] == "extra_forbidden":
            hint = f" Leave it out, or give {NEUTRAL[param]!r}." if param in NEUTRAL else ""
            message = f"This server doesn't support `{place}`.{hint or suggestion(place, cls.model_fields)}"
            raise ApiError(400, message, param, "unsupported_parameter")
        if first["type"] == "missing":
            raise ApiError(400, f"`{place}` is missing.", param, "missing_required_parameter")
        rule = cls.model_fields[param].description  # for a union, whose errors are about each member
        problem = f"`{param}` must be {rule}" if rule else f"`{place}`: {first['msg']}"
        raise ApiError(400, f"{problem}, not {reprlib.repr(first['input'])}.", param, "invalid_value")


class StreamOptions(Body):
    include_usage: bool = False


class Generate(Body):
    """What both routes take. The last three fields aren't OpenAI's, and have vLLM's names."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = Field(
        [], description=f"a text or up to {MAX_STOPS} texts, of 1 to {LONGEST_STOP} characters each"
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # names the caller, and asks for nothing
    top_k: int | None = Field(None, ge=1)
    stop_token_ids: Ids = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False

    def sampling(self, max_new_tokens: int) -> Sampling:
        return Sampling(
            max_new_tokens=max_new_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=None if self.seed is None else self.seed % 2**64,
            stop=self.stop,
            stop_tokens=self.stop_token_ids,
            ignore_end=self.ignore_eos,
        )


class Completion(Generate):
    prompt: str | Ids | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Ids], Field(fail_fast=True)] = (
        Field(description="a text, a list of token ids, or a list of either")
    )
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]  # type: ignore[arg-type, list-item]

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class Message(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)  # the chat template decides what other keys mean

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None


class Chat(Generate):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, bool | int | str] = Field({}, max_length=16)  # vLLM's name

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", "top_logprobs", "invalid_value")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(
                400, "Give `max_completion_tokens` or `max_tokens`, not both.", "max_tokens", "invalid_value"
            )
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def prompts(self) -> list[Prompt]:
        roles = {"developer": "system"}  # OpenAI's newer name, which templates don't know
        messages = [one.model_dump() | {"role": roles.get(one.role, one.role)} for one in self.messages]
        return [Conversation(messages, variables=self.chat_template_kwargs)]

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Tokenize(Body):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: Ids

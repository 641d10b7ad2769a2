"""The kinds of value that the schema is made of, and their shorthands."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_written(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if value is None and isinstance(field.default, Section | tuple | dict):
            return field.default  # a heading whose keys are all commented out
        items = value if isinstance(value, list | tuple) else [value]
        if field.annotation not in (bool, bool | None) and any(isinstance(item, bool) for item in items):
            raise ValueError("takes a value other than true or false")  # Python would count them as 1 and 0
        return items if isinstance(value, str | int) and _is_list(field.annotation) else value


def _is_list(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType):
        return any(map(_is_list, get_args(annotation)))
    return get_origin(annotation) is tuple and Ellipsis in get_args(annotation)


def _expand_home(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} isn't a path")
    return os.path.expanduser(text)  # noqa: PTH111 - Path would also rewrite globs and hub names


def _count_or_all(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"should be a count or `all`, not {value!r}") from None


def _one_or_several(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value or None)
    except ValidationError:
        raise ValueError(f"should be a field's name or a list of names, not {value!r}") from None


def _text_or_messages(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        prompt = validate(value)
    except ValidationError:
        prompt = [{}]
    if not isinstance(prompt, str) and not all({"role", "content"} <= message.keys() for message in prompt):
        raise ValueError(f"should be a text in quotes, or a list of messages with `role` and `content`, not {value!r}")
    return prompt


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def source_list(value: Any) -> list[Any]:
    """A source may be just its path, and a list of one may be just that one."""
    return [{"path": source} if isinstance(source, str | os.PathLike) else source for source in _listed(value)]


def reward_list(value: Any) -> list[Any]:
    """A reward may be just its function, and a list of one may be just that one."""
    return [{"function": reward} if isinstance(reward, str) else reward for reward in _listed(value)]


def named_sources(value: Any) -> list[Any]:
    """As `source_list`, or a mapping from names to sources."""
    if not isinstance(value, dict) or "path" in value:
        return source_list(value)
    sources = zip(value, source_list(list(value.values())), strict=True)
    return [{"name": name} | source if isinstance(source, dict) else source for name, source in sources]


Location = Annotated[str, BeforeValidator(_expand_home)]
FilePath = Annotated[Path, BeforeValidator(_expand_home)]
CountOrAll = Annotated[NonNegativeInt | Literal["all"] | None, WrapValidator(_count_or_all)]
SamplePrompt = Annotated[str | list[dict[str, str]], WrapValidator(_text_or_messages)]
FieldPaths = Annotated[str | tuple[str, ...], WrapValidator(_one_or_several)]

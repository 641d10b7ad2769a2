"""The rewards that a config names with one word."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from broadloom.config.schema import RewardConfig

# A minus after a digit is a subtraction, and a comma belongs to a number only before a group of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def score_with(
    reward: RewardConfig, /, completions: list[Any], completion_ids: list[Any], **fields: Any
) -> list[float]:
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    rows = (
        {name: values[index] for name, values in fields.items() if name != "prompts"} for index in range(len(texts))
    )
    return [float(BUILT_IN[reward.function](reward, *each)) for each in zip(texts, completion_ids, rows, strict=True)]


def _expected(reward: RewardConfig, row: Mapping[str, Any]) -> str:
    if row.get(reward.field) is None:
        has = ", ".join(f"`{name}`" for name, value in row.items() if value is not None) or "no other fields"
        raise LookupError(f"the row has no `{reward.field}` for the reward's `field`. It has {has}")
    return str(row[reward.field])


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("$", ""))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _same_number(reward: RewardConfig, text: str, ids: list[int], row: Mapping[str, Any]) -> bool:
    expected = _expected(reward, row)
    wanted = Decimal(expected) if type(row[reward.field]) is float else _last_number(expected)
    if wanted is None or not wanted.is_finite():
        raise ValueError(f"`{reward.field}` has no number in it: {expected!r:.60}")
    return _last_number(text) == wanted


BUILT_IN: dict[str, Callable[[RewardConfig, str, list[int], Mapping[str, Any]], float]] = {
    "number": _same_number,
    "exact": lambda reward, text, ids, row: text.strip() == _expected(reward, row).strip(),
    "pattern": lambda reward, text, ids, row: bool(re.search(reward.pattern or "", text, re.DOTALL)),
    "length": lambda reward, text, ids, row: -abs(len(ids) / (reward.tokens or 1) - 1),
}

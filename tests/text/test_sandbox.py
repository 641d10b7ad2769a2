import enum
import os
import signal
from collections import UserList
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import pytest

from broadloom.chat import sandbox
from broadloom.errors import BroadloomError
from broadloom.text import Conversation
from tests.text.folders import load


def render(source, text=""):
    tokenizer = load("bytes", chat_template=source + "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    return tokenizer.chat.prompt(Conversation([{"role": "user", "content": text}])).removesuffix("<|im_end|>")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "stopped: .*unsafe"),
        ("{{ messages.append(1) }}", "stopped: .*unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "stopped: .*recursion"),
        ("{{ range(10 ** 9) | list }}", "stopped: Range too big"),
        ("{{ 'a' * 2 ** 30 }}", "stopped: .*MiB of memory"),
        ("{{ '%*d' | format(2 ** 30, 1) }}", "stopped: .*MiB of memory"),
        ("{{ 'a'.ljust(2 ** 26 + messages | length) }}", "stopped: it writes more than"),
        pytest.param("{{ 9 ** (9 ** 9) }}", "stopped: it takes more than 2 seconds", marks=pytest.mark.slow),
        ("ok\n{% if %}", "line 2"),
        ("{% include 'other.jinja' %}", "no loader"),
        pytest.param("{{ " + "(" * 5000 + " }}", "nested too deeply", id="nesting"),
        pytest.param("a" * 300_000, "the limit is", id="size"),
    ],
)
def test_a_runaway_or_broken_template_is_explained_and_the_next_one_works(source, message):
    with pytest.raises(BroadloomError, match=message):
        render(source)
    assert render("fine") == "fine"


def test_jinjas_ordinary_filters_are_there():
    source = (
        "{{ 2.26 | round(1) }} {{ [1, 2] | sum }} {{ 'abc' | slice(2) | map('join') | list }} {{ 'a' | center(3) }}"
    )
    assert render(source) == "2.3 3 ['ab', 'c']  a "


def test_the_callers_own_classes_reach_a_template_as_plain_values():
    role = enum.Enum("Role", {"USER": "user"}, type=str).USER
    turn = MappingProxyType({"role": role, "content": "a", "when": object()})
    assert load("bytes").chat.prompt(Conversation(UserList([turn]))).startswith("<|im_start|>user\na")


def test_threads_get_their_own_answers_and_a_dead_worker_is_replaced():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda text: render("", text), "abcdef")) == list("abcdef")
    sandbox.stop_workers(keep=1)
    (worker,) = sandbox._idle
    os.kill(worker.pid, signal.SIGKILL)
    worker.wait()
    assert render("fine") == "fine"

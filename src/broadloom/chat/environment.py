"""Jinja's sandbox, set up as transformers sets it up. Only a worker process may render: see `sandbox`."""

import json
import signal
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from broadloom.chat.messages import UnusableChat
from broadloom.chat.sandbox import MAX_BYTES, MAX_CHARACTERS, MAX_SECONDS, stopped
from broadloom.errors import BroadloomError


class _GenerationTags(Extension):
    """`{% generation %}` writes the caller's two marks around its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Name(name, "load")], lineno=line) for name in ("_opening", "_closing"))
        return [opening, *body, closing]


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]  # spares an exception for each `message.role`
        return super().getattr(obj, attribute)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, and transformers' doesn't."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise UnusableChat(f"the chat template refuses it: {str(message)[:300]}")


class Template:
    def __init__(self, source: str) -> None:
        environment = _Environment()
        _restart_clock()  # Jinja works out constants as it compiles
        try:
            tree = environment.parse(source)
            # What the template can tell apart: the variables that it reads, and the keys that it may look up.
            self.variables = {node.name for node in tree.find_all(nodes.Name)}
            self.keys = {node.attr for node in tree.find_all(nodes.Getattr)}
            self.keys |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise BroadloomError(f"The chat template is not valid at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError, ValueError):
            raise stopped("it is nested too deeply, or holds a huge constant") from None

    def render(self, variables: Mapping[str, Any], tags: tuple[str, str]) -> str:
        """`tags` are written around each generation block."""
        _restart_clock()
        try:
            text = self._template.render(variables, _opening=tags[0], _closing=tags[1])
        except UnusableChat:
            raise
        except MemoryError:
            raise stopped(f"it needs more than {MAX_BYTES >> 20:,} MiB of memory") from None
        except (SecurityError, RecursionError, OverflowError) as error:
            raise stopped(str(error).rstrip(".")) from None
        except Exception as error:  # a template can raise whatever the methods that it calls can
            raise UnusableChat(f"the chat template fails on it: {str(error)[:300]}") from None
        if len(text) > MAX_CHARACTERS:
            raise stopped(f"it writes more than {MAX_CHARACTERS:,} characters")
        return text


def _restart_clock() -> None:
    """The timer's signal ends the process, which also stops a loop inside C, such as a huge power."""
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)

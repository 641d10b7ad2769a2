"""Run a stranger's Jinja template as transformers does, within limits on time and memory.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop for ever or fill the memory. So every
loop and call reports to a meter, and each way to build a large value is sized up before it runs.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import wraps
from string import Formatter
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from broadloom.errors import BroadloomError
from broadloom.text.messages import UnusableChat

MAX_SOURCE = 2**18  # characters in a template
MAX_VALUE = 2**26  # characters in a rendering, or in any value on the way
MAX_TOTAL = 2**29  # characters in all the large values of one rendering
MAX_SECONDS = 2.0  # of processor time for one rendering
MAX_BITS = 2**10  # in a number

SMALL = 2**12  # values below this size aren't counted: the time limit bounds how many there are
ITEM = 8  # what a member of a list counts for
REMOVED_FILTERS = ("batch", "center", "pprint", "random", "round", "slice", "sum", "urlize", "wordwrap")
REMOVED_METHODS = {"center", "expandtabs", "ljust", "rjust", "translate", "zfill", "to_bytes", "encode", "fromkeys"}
PERCENT_FIELD = re.compile(r"%(\(|[-+ #\d.*]*)")
WIDE_FIELD = re.compile(r"[*({]|\d{3}")


class _Meter(threading.local):
    def start(self) -> None:
        self.steps = self.total = 0
        self.started: float | None = None

    def step(self) -> None:
        self.steps += 1
        if self.steps % 64 == 0:  # reading this clock is a system call
            self.check_time()

    def check_time(self) -> None:
        now = time.thread_time()
        self.started = self.started or now
        if now - self.started > MAX_SECONDS:
            raise SecurityError(f"it takes more than {MAX_SECONDS:g} seconds")

    def reserve(self, size: int) -> None:
        if size > SMALL:
            self.total += size
            self.check_time()
            if size > MAX_VALUE or self.total > MAX_TOTAL:
                raise SecurityError(f"it builds more than {MAX_VALUE:,} characters of text")


_meter = _Meter()


def _size(value: object, indent: int = 0, depth: int = 0) -> int:
    """About the length of a value's text. A list that holds another twice counts it twice."""
    if isinstance(value, str):
        return len(value)
    _meter.step()
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    elif not isinstance(value, list | tuple):
        return ITEM
    return sum(ITEM + indent * (depth + 1) + _size(item, indent, depth + 1) for item in value)


def _sized(value: Any) -> Any:
    _meter.reserve(_size(value))
    return value


def _metered(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _meter.step()
        yield item


def _concatenate(parts: Iterable[object]) -> str:
    kept, size = [], 0
    for part in parts:
        kept.append(part if isinstance(part, str) else str(_sized(part)))
        size += len(kept[-1])
        if size > MAX_VALUE:
            break
    _meter.reserve(size)
    return "".join(kept)


def _reserve_format(text: str, values: object, percent: bool) -> None:
    fields = PERCENT_FIELD.findall(text) if percent else [spec or "" for _, _, spec, _ in Formatter().parse(text)]
    if any(map(WIDE_FIELD.search, fields)):
        raise SecurityError("it formats a field that may be very wide")
    _meter.reserve(len(text) + len(fields) * (100 + _size(values)))


def _reserve_growth(name: str, subject: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Size up a filter or string method whose result can be the product of its inputs' sizes."""
    extra = [*args, *kwargs.values()]
    widest = max((value if isinstance(value, int) else _size(value) for value in extra), default=4)
    if name == "format":
        _reserve_format(str(subject), extra, percent=True)
    elif name == "replace" and isinstance(subject, str) and len(args) >= 2:
        _meter.reserve(len(subject) + subject.count(str(args[0])) * _size(args[1]))
    elif name == "indent" and isinstance(subject, str):
        _meter.reserve(len(subject) + (len(subject.splitlines()) + 1) * widest)
    elif name in ("join", "tojson") and not isinstance(subject, str):
        _meter.reserve(_size(subject, indent=widest))
    else:
        _meter.reserve(_size(subject) * (1 if name == "tojson" else max(1, widest)))


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _meter.step()
        subject, rest = args[first], args[first + 1 :]
        if name in ("join", "list") and isinstance(subject, Iterator):
            subject = list(_metered(subject))
        if name in ("format", "indent", "join", "replace", "tojson"):
            _reserve_growth(name, subject, rest, kwargs)
        elif name in ("list", "sort", "groupby", "unique", "min", "max") and isinstance(subject, str):
            _meter.reserve(len(subject) * ITEM)
        result = function(*args[:first], subject, *rest, **kwargs)
        if isinstance(result, str):
            _meter.reserve(len(result))
        return _metered(result) if isinstance(result, Iterator) else result

    return guarded


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, and transformers' doesn't."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise UnusableChat(f"the chat template refuses it: {str(message)[:300]}")


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what is assigned to one isn't sized up, so it must never be printed whole


class _GenerationTags(Extension):
    """`{% generation %}` writes the caller's two marks around its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opening, closing = (nodes.Output([nodes.Name(name, "load")], lineno=line) for name in ("_opening", "_closing"))
        return [opening, *body, closing]


class _AddMeters(NodeTransformer):
    """Routes what the sandbox has no hook for through our filters: loops, `~`, slices and literal collections."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._filter(node.iter, "_metered")
        elif isinstance(node, nodes.Concat):
            return self._filter(nodes.List(node.nodes, lineno=node.lineno), "_concatenate")
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return self._filter(node, "_sized")
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return self._filter(node, "_sliced")
        return node

    @staticmethod
    def _filter(node: nodes.Node, name: str) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _sliced(value: Any) -> Any:
    _meter.reserve(len(value))
    return value


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenate)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_GenerationTags, loopcontrols]
        )
        filters: dict[str, Any] = self.filters | {"tojson": _to_json}
        self.filters = {name: _guarded(name, filters[name]) for name in filters if name not in REMOVED_FILTERS}
        self.filters |= {"_metered": _metered, "_concatenate": _concatenate, "_sized": _sized, "_sliced": _sliced}
        today = datetime.now()  # fixed, so that two renderings of a chat agree
        del self.globals["lipsum"]
        self.globals["namespace"] = _Namespace
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": lambda form: today.strftime(form[:99])}

    def getitem(self, obj: Any, argument: Any) -> Any:
        return obj[argument] if type(obj) is dict and argument in obj else super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]  # spares an exception for each `message.role`
        if attribute.startswith("_"):
            raise SecurityError(f"it reads the private attribute {attribute}")
        return super().getattr(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if type(left) is str and type(right) is str and operator == "+":
            if len(left) + len(right) > SMALL:
                _meter.reserve(len(left) + len(right))
            return left + right
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_BITS:
                raise SecurityError(f"it builds a number of more than {MAX_BITS} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _meter.reserve(_size(right) * left if isinstance(left, int) else _size(left) * right)
        elif operator == "%" and isinstance(left, str):
            _reserve_format(left, right, percent=True)
        else:
            _meter.reserve(_size(left) + _size(right))
        return super().call_binop(context, operator, left, right)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        _meter.step()
        method = getattr(__obj, "__wrapped__", __obj)  # the sandbox wraps str.format
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        given = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        if name in REMOVED_METHODS:
            raise SecurityError(f"it calls {name}, which isn't available")
        if isinstance(owner, str) and name == "join" and args:
            args = (list(args[0]),)
            _reserve_growth(name, args[0], (owner,), {})
        elif isinstance(owner, str) and name == "replace":
            _reserve_growth(name, owner, args, given)
        elif isinstance(owner, str) and name in ("format", "format_map"):
            _reserve_format(owner, [args, given], percent=False)
        elif isinstance(owner, str):
            _meter.reserve(len(owner))
        elif not isinstance(__obj, Macro) or __obj.catch_varargs or __obj.catch_kwargs:
            _sized([args, given])  # it may keep its arguments, as `dict` does
        return super().call(__context, __obj, *args, **kwargs)


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise BroadloomError(f"The chat template has {len(source):,} characters, and the limit is {MAX_SOURCE:,}.")
        environment = _Environment()
        _meter.start()  # Jinja works out constants as it compiles
        try:
            tree = _AddMeters().visit(environment.parse(source)).set_environment(environment)
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise BroadloomError(f"The chat template is not valid at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, MemoryError, ValueError):
            raise BroadloomError("The chat template is nested too deeply. Use a simpler one.") from None

    def render(self, variables: Mapping[str, Any], tags: tuple[str, str]) -> str:
        """`tags` are written around each generation block."""
        _meter.start()
        try:
            return self._template.render(variables, _opening=tags[0], _closing=tags[1])
        except UnusableChat:
            raise
        except (SecurityError, RecursionError, OverflowError, MemoryError) as error:
            raise BroadloomError(f"The chat template was stopped: {error}. Set another model.chat_template.") from None
        except Exception as error:  # a template can raise whatever the methods that it calls can
            raise UnusableChat(f"the chat template fails on it: {str(error)[:300]}") from None

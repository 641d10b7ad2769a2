"""Runs a stranger's chat template in worker processes, within limits on time and memory.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop for ever or fill the memory. The kernel
stops both in a process of its own. Each thread that renders gets a worker, so templates also use every core.
`multiprocessing` won't do: it would fork a process that holds CUDA and threads, or run the user's script again.
"""

import atexit
import io
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache
from numbers import Real
from typing import Any

from broadloom.chat.messages import Conversation, Refusal, Rendering
from broadloom.errors import BroadloomError

MAX_SOURCE = 2**18  # characters in a template
MAX_CHARACTERS = 2**26  # in a rendering
MAX_SECONDS = 2.0  # of processor time for one rendering
MAX_BYTES = 2**30  # of a worker's memory
BATCH = 1024  # conversations that a worker holds at once


@dataclass(frozen=True)
class TemplateSettings:
    source: str
    roles: tuple[tuple[str, str], ...]  # the template's variables such as `eos_token`
    added: tuple[str, ...]  # the tokenizer's added tokens
    stops: tuple[str, ...]
    now: datetime  # fixed, so that two renderings of a chat agree


class ChatTemplate:
    """Any number of threads may use one at once."""

    def __init__(self, settings: TemplateSettings) -> None:
        if (length := len(settings.source)) > MAX_SOURCE:
            raise BroadloomError(f"The chat template has {length:,} characters, and the limit is {MAX_SOURCE:,}.")
        self._settings = settings
        self.turn_end: str | None = _ask(settings, "turn_end")  # the first added token after an answer

    def mentions(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self._settings.source) is not None

    def prompt(self, conversation: Conversation) -> str:
        """The text after which the assistant writes its next turn."""
        return _ask(self._settings, "prompt", conversation)

    def render(self, conversations: Sequence[Conversation]) -> list[Rendering | Refusal]:
        """Each one's text, with the assistant's turns. One is refused rather than guessed at."""
        batches = (conversations[start : start + BATCH] for start in range(0, len(conversations), BATCH))
        return [result for batch in batches for result in _ask(self._settings, "render_each", batch)]


def stopped(reason: str) -> BroadloomError:
    return BroadloomError(f"The chat template was stopped: {reason}. Set another model.chat_template.")


_idle: list["subprocess.Popen[bytes]"] = []
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def stop_workers(keep: int = 0) -> None:
    while len(_idle) > keep:
        _stop(_idle.pop())


class _PlainPickler(pickle.Pickler):
    """A worker can't import the classes of the caller's program, so their objects go as plain values."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | date | Conversation | TemplateSettings):
            return NotImplemented
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, Mapping | Sequence):
            return (dict, ([*value.items()],)) if isinstance(value, Mapping) else (list, ([*value],))
        return (float, (float(value),)) if isinstance(value, Real) else (str, (str(value),))


def _ask(settings: TemplateSettings, method: str, *arguments: object) -> Any:
    _PlainPickler(request := io.BytesIO()).dump((settings, method, arguments))
    worker = _take_worker()
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(request.getbuffer())
        worker.stdin.flush()
        answer = pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        worker.wait()
        if _stop(worker) == -signal.SIGPROF:
            raise stopped(f"it takes more than {MAX_SECONDS:g} seconds") from None
        raise BroadloomError(f"The process that renders chats ended with status {worker.returncode}.") from None
    except BaseException:
        _stop(worker)  # its answer would reach the next caller
        raise
    _idle.append(worker)
    if isinstance(answer, BroadloomError):
        raise answer
    return answer


def _take_worker() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _stop(worker)
        return worker
    # In a session of its own, it doesn't hear the terminal's Ctrl-C. It ends when its input does.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,
    )


def _stop(worker: "subprocess.Popen[bytes]") -> int:
    with suppress(BrokenPipeError), worker:
        worker.kill()
    return worker.returncode


def serve() -> None:
    """A worker's whole life."""
    from broadloom.chat.rendering import Renderer

    renderer = lru_cache(maxsize=4)(Renderer)
    for fatal in (signal.SIGPIPE, signal.SIGPROF):
        signal.signal(fatal, signal.SIG_DFL)
    for notice in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler tells every process of a job, and the trainer saves
        signal.signal(notice, signal.SIG_IGN)
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    with suppress(EOFError):
        while True:
            settings, method, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(renderer(settings), method)(*arguments)
            except BroadloomError as error:
                answer = error
            except MemoryError:
                answer = stopped(f"it needs more than {MAX_BYTES >> 20:,} MiB of memory")
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()

"""The cheap checks before step 1: that all nodes have the same inputs, and write to the same disk.

Every rank calls each of these together, and all raise the same error.
"""

import json
import os
import shutil
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from broadloom.comm.agreement import exchange, on_first_rank
from broadloom.comm.group import Group
from broadloom.comm.network import node_name
from broadloom.config.schema import Config
from broadloom.errors import BroadloomError, ConfigError

DISK_PATIENCE_SECONDS = 5.0  # a network file system may show a new file late
# Each node may keep these where it likes. What lies there is compared instead.
_PLACES = ("output", "cache", "path", "pretrained", "tokenizer", "chat_template", "teacher", "adapter", "branch_from")
_MOST_LINES = 8


def require_same(host: Group, facts: Mapping[str, Any]) -> None:
    """`facts` are JSON values, each under the words that name it for the user."""
    nodes, theirs = zip(*exchange(host, [node_name(), dict(facts)]), strict=True)
    lines = []
    for name in dict.fromkeys(name for one in theirs for name in one):
        values = [json.dumps(one.get(name)) for one in theirs]
        usual = Counter(values).most_common(1)[0][0]
        odd = {nodes[rank]: (rank, value) for rank, value in reversed(list(enumerate(values))) if value != usual}
        others = f"{usual} on {nodes[values.index(usual)]}"
        lines += [
            f"{node}, rank {rank}, differs in {name}: {own}, against {others}" for node, (rank, own) in odd.items()
        ]
    if lines:
        more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
        listed = "".join(f"\n  {line}" for line in lines[:_MOST_LINES] + more)
        raise BroadloomError(f"The nodes don't agree:{listed}\nGive every node the same, and start again.")


def require_same_start(host: Group, config: Config | None) -> None:
    """The versions and the config. This comes first, as ranks that differ in them may not even meet again."""
    if host.size == 1:
        return
    code = 0  # a checksum of the source, since checkouts that differ may have one version number
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        code = zlib.crc32(path.read_bytes(), code)
    versions = {"Broadloom's version": f"{code:08x}", "torch's version": torch.__version__}
    require_same(host, versions | dict(_settings(config.model_dump(mode="json"), "") if config else ()))


def _settings(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list) and value:
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _settings(bool(inner) if name in _PLACES else inner, f"{key}.{name}")
    else:
        yield f"the config's {key[1:]}", value


def require_shared(host: Group, folder: Path) -> None:
    """Each rank writes into a folder that the first has just made."""
    if host.size == 1:
        return
    probe = folder / on_first_rank(host, lambda: Path(tempfile.mkdtemp(prefix=".probe-", dir=folder)).name)
    problems = dict.fromkeys(filter(None, exchange(host, _try_writing(probe / str(host.rank)))))
    if host.rank == 0:
        shutil.rmtree(probe, ignore_errors=True)
    if problems:
        found = "; ".join(list(problems)[:_MOST_LINES])
        raise ConfigError("output", f"{folder} must be on a disk that all nodes share, but {found}.")


def _try_writing(path: Path) -> str | None:
    deadline = time.monotonic() + DISK_PATIENCE_SECONDS
    while True:
        try:
            path.touch()
            return None
        except FileNotFoundError:
            if time.monotonic() > deadline:
                return f"{node_name()} doesn't see what the first node wrote there"
        except OSError as error:
            return f"{node_name()} can't write there ({error.strerror})"
        time.sleep(0.1)
        for folder in list(path.parents)[1:3]:
            with suppress(OSError):
                os.listdir(folder)  # noqa: PTH208 - this makes NFS forget that a name was missing

"""`broadloom cache`."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from broadloom.cli.arguments import AsJson, print_json
from broadloom.errors import BroadloomError
from broadloom.terminal import printable

if TYPE_CHECKING:
    from broadloom.data.cache import Cache, Entry

cache = typer.Typer(no_args_is_help=True, help="List or clear the token cache.")

Folder = Annotated[
    Path | None, typer.Argument(help="A config's data.cache. By default $BROADLOOM_CACHE, else ~/.cache/broadloom.")
]
SourceText = Annotated[str, typer.Option("--source", help="Only entries whose source's path holds this text.")]
OlderThan = Annotated[float, typer.Option(min=0, max=10**5, metavar="DAYS", help="Only entries made this long ago.")]


@cache.command("list")
def list_entries(
    folder: Folder = None, source: SourceText = "", older_than: OlderThan = 0, as_json: AsJson = False
) -> None:
    """Show what has been tokenised and packed, and its size on disk."""
    store, entries = _select(folder, source, older_than)
    if as_json:
        listed = [vars(entry) | {"folder": str(entry.folder), "made": entry.made.isoformat()} for entry in entries]
        print_json({"folder": str(store.folder), "entries": listed})
        return
    for entry in entries:
        if entry.kind != "digests":
            tokens = "" if entry.tokens is None else f"{entry.tokens:,} tokens"
            size = f"{entry.size / 1e6:,.1f} MB"
            print(printable(f"{entry.made:%Y-%m-%d %H:%M}  {entry.kind:<10} {size:>12} {tokens:>22}  {entry.source}"))
    print(f"{_total(entries)} in {store.folder}")


@cache.command()
def clear(
    folder: Folder = None,
    source: SourceText = "",
    older_than: OlderThan = 0,
    force: Annotated[bool, typer.Option("--force", help="Even while a run is using the cache.")] = False,
) -> None:
    """Delete entries. Whatever a run needs later is tokenised again."""
    store, entries = _select(folder, source, older_than)
    store.clear(entries, force)
    print(f"Deleted {_total(entries)} from {store.folder}")


def _select(folder: Path | None, source: str, days: float) -> tuple["Cache", list["Entry"]]:
    from broadloom.data.cache import Cache

    if folder and not folder.expanduser().is_dir():
        raise BroadloomError(f"{folder} isn't a folder. Give the one that the config's data.cache names, or none.")
    store, latest = Cache(folder), datetime.now() - timedelta(days=days)
    return store, [entry for entry in store.entries() if source in entry.source and (not days or entry.made <= latest)]


def _total(entries: list["Entry"]) -> str:
    return f"{sum(entry.size for entry in entries) / 1e6:,.1f} MB"

"""Readers, the token cache and packed rows. No torch.

Files become records (`readers`), records become samples (`records`), and those become shards of tokens in the cache
(`tokens`). Shards are laid out in rows (`layouts`), which are shuffled and mixed (`order`). Whatever is left out on the
way is counted (`findings`).
"""

from broadloom.data.continuation import Continuation
from broadloom.data.preparation import PreparedData, evaluation_rows, prepare_data
from broadloom.data.progress import show_progress
from broadloom.data.readers.memory import RowData
from broadloom.data.rows import IGNORED, Rows, RowSet

__all__ = [
    "IGNORED",
    "Continuation",
    "PreparedData",
    "RowData",
    "RowSet",
    "Rows",
    "evaluation_rows",
    "prepare_data",
    "show_progress",
]

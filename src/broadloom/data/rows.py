"""What the data layer hands the trainer: packed rows of tokens."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from broadloom.spec.cost import SPARSE_TARGETS, Contents

IGNORED = -100


@dataclass(frozen=True)
class Rows:
    """Arrays of shape [rows, sequence_length]. The unused end of a row is one more document, with no targets."""

    tokens: NDArray[np.int64]
    labels: NDArray[np.int64]  # the token that each slot must predict, or IGNORED
    positions: NDArray[np.int64]  # 0 where a document or a row starts
    # Only for preferences: 2 * pair for a chosen sequence, one more for its rejected one, and -1 on padding. A pair's
    # number is fixed, below `RowSet.pairs`, and both its sequences lie in one row.
    sequences: NDArray[np.int64] | None = None
    origins: NDArray[np.int64] | None = None  # only for sampled rows: each label's number among the step's, or -1

    def document_lengths(self) -> NDArray[np.int64]:
        """Of the documents that have a target, which leaves out the padding."""
        lengths, trained = self._documents()
        return lengths[trained]

    def is_text(self) -> NDArray[np.bool_]:
        """Whether each slot lies in one of those documents."""
        lengths, trained = self._documents()
        return trained.repeat(lengths).reshape(self.tokens.shape)

    def contents(self, quantiles: int = 16) -> Contents:
        """For the planner. Padding takes time as any document does."""
        lengths, trained = self._documents()
        by_token = np.sort(lengths).repeat(np.sort(lengths))
        typical = by_token[(2 * np.arange(quantiles) + 1) * len(by_token) // (2 * quantiles)]
        targets, filled = float((self.labels != IGNORED).mean()), float(lengths[trained].sum() / len(by_token))
        return Contents(tuple(typical.tolist()), targets if targets < SPARSE_TARGETS else 1.0, filled)

    def _documents(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        starts = np.flatnonzero(self.positions == 0)
        trained = np.logical_or.reduceat(self.labels.ravel() != IGNORED, starts)
        return np.diff(starts, append=self.positions.size), trained


class RowSet(Protocol):
    """A numbered sequence of rows. Any stretch of it is found without reading what comes before."""

    @property
    def length(self) -> int:
        """The number of rows."""

    @property
    def pairs(self) -> int:
        """The number of distinct preference pairs, which is 0 for other data."""

    @property
    def fingerprint(self) -> str:
        """Changes when the content or order of the rows does, but not with their number or their files' place."""

    def read(self, start: int, stop: int) -> Rows:
        """Rows `start` up to `stop`. Those past the end are fillers with no targets."""

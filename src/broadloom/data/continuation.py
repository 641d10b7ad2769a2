"""What a checkpoint records of the data, so that a resumed run takes the very rows that it would have."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Continuation:
    date: datetime.date = field(default_factory=datetime.date.today)  # for a chat template that writes it
    # A run's last step may be short. If the run is then lengthened, the places that stayed empty come before its rows.
    empty_places: int = 0

    @classmethod
    def after(cls, step: int, batch_size: int, saved: Mapping[str, Any], today: datetime.date) -> Self:
        """`saved` is what `save` gave at that step. Older checkpoints have only its `rows`."""
        date = datetime.date.fromisoformat(saved["date"]) if "date" in saved else today
        places = step * batch_size
        return cls(date, saved.get("empty_places", 0) + max(places - saved.get("rows", places), 0))

    def save(self, rows: int) -> dict[str, Any]:
        return {"rows": rows, "date": self.date.isoformat(), "empty_places": self.empty_places}

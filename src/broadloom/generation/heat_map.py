"""Recall by length and depth, as a coloured table and as a picture."""

from dataclasses import dataclass
from html import escape

from rich.table import Table
from rich.text import Text

CELL_WIDTH, CELL_HEIGHT, LEFT, TOP = 52, 30, 80, 74
MISSED, FOUND = (253, 224, 200), (22, 84, 150)  # they differ in lightness, so no colour vision is needed


@dataclass(frozen=True)
class HeatMap:
    model: str
    lengths: list[int]
    depths: list[float]
    trials: int  # in each cell
    accuracy: list[list[float]]  # [length][depth]

    def table(self) -> Table:
        table = Table(box=None, padding=(0, 0, 0, 1), caption=self._caption(), caption_justify="left", min_width=44)
        for heading in ["tokens", *(f"{depth:.0%}" for depth in self.depths)]:
            table.add_column(heading, justify="right", no_wrap=True)
        for length, row in zip(self.lengths, self.accuracy, strict=True):
            cells = [Text(f"{_percent(share):>4}", style="{} on {}".format(*_colours(share))) for share in row]
            table.add_row(f"{length:,}", *cells)
        return table

    def svg(self) -> str:
        width, height = max(LEFT + CELL_WIDTH * len(self.depths) + 12, 360), TOP + CELL_HEIGHT * len(self.lengths) + 12
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
            f'font-size="13" text-anchor="middle"><rect width="{width}" height="{height}" fill="white"/>',
            f'<text x="12" y="20" text-anchor="start" font-weight="bold">{escape(self.model)}</text>',
            f'<text x="12" y="39" text-anchor="start">{escape(self._caption())}</text>',
            _label(-1.2, -1, "tokens"),
            *(_label(column, -1, f"{depth:.0%}") for column, depth in enumerate(self.depths)),
        ]
        for row, (length, shares) in enumerate(zip(self.lengths, self.accuracy, strict=True)):
            parts.append(_label(-1.2, row, f"{length:,}"))
            for column, share in enumerate(shares):
                ink, paper = _colours(share)
                place = f'x="{LEFT + column * CELL_WIDTH}" y="{TOP + row * CELL_HEIGHT}"'
                parts.append(f'<rect {place} width="{CELL_WIDTH - 1}" height="{CELL_HEIGHT - 1}" fill="{paper}"/>')
                parts.append(_label(column, row, _percent(share), ink))
        return "\n".join([*parts, "</svg>\n"])

    def _caption(self) -> str:
        return f"% of keys found at each depth, out of {self.trials}"


def _percent(share: float) -> str:
    return str(int(share * 100 + 1e-9))  # rounded down, so that 100 means no miss


def _colours(share: float) -> tuple[str, str]:
    """Of a cell's text, and of its background."""
    channels = (round(low + (high - low) * share) for low, high in zip(MISSED, FOUND, strict=True))
    return "#ffffff" if share > 0.6 else "#000000", "#" + bytes(channels).hex()


def _label(column: float, row: int, text: str, ink: str = "#000000") -> str:
    x, y = LEFT + (column + 0.5) * CELL_WIDTH, TOP + (row + 0.65) * CELL_HEIGHT
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{ink}">{text}</text>'

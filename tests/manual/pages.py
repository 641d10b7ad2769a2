"""The README and the pages under docs/, cut into their fenced blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_FENCE = re.compile(r"^( *)(```|~~~)(.*?)\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)
_MARK = re.compile(r"# needs (a GPU|a cluster|the network)\b")


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    line: int
    language: str
    text: str

    def commands(self):
        return [line for line in self.text.replace("\\\n", "").splitlines() if line.strip()]


def blocks(page):
    text = PAGES[page].read_text()
    for match in _FENCE.finditer(text):
        before = text[: match.start()]
        body = re.sub(f"(?m)^{match[1]}", "", match[4])
        yield Block(page, headings(before)[-1], before.count("\n") + 1, match[3], body)


def prose(text):
    return _FENCE.sub("", text)


def headings(text):
    return re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)


def is_marked(code):
    """Whether a comment tells the reader that this needs what a test doesn't have."""
    return bool(_MARK.search(code))

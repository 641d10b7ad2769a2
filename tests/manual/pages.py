"""The README and the pages under docs/, cut into their blocks, code spans, links and headings."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

_MARK = re.compile(r"# needs (a GPU|a cluster|the network)\b")


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str

    def commands(self):
        return [line for line in self.text.replace("\\\n", "").splitlines() if line.strip()]


class Page:
    def __init__(self, path):
        self.path, self.name, self.text = path, path.stem, path.read_text()
        tokens = MarkdownIt().enable("table").parse(self.text)
        inline = [child for token in tokens for child in token.children or ()]
        code = [token for token in tokens if token.type in ("fence", "code_block")]
        self.blocks = [Block(token.map[0] + 1, token.info, token.content) for token in code]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [link for token in inline if (link := token.attrs.get("href") or token.attrs.get("src"))]
        titles = [title.content for opening, title in pairwise(tokens) if opening.type == "heading_open"]
        self.anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    def commands(self):
        """The lines of its shell blocks, and whatever its prose sets as code."""
        return [line for block in self.blocks if block.language == "sh" for line in block.commands()] + self.spans


def is_marked(code):
    """Whether a comment tells the reader that this needs what a test doesn't have."""
    return bool(_MARK.search(code))


PAGES = {page.name: page for page in map(Page, [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))])}

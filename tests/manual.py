"""Reads the manual's pages, for the tests that hold them to the product."""

from markdown_it import MarkdownIt

from support import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])


def blocks(page):
    """The language and the text of each fenced block, in order."""
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    return [(token.info, token.content) for token in tokens if token.type == "fence"]

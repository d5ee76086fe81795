"""The manual's code runs, its JSON is accepted and its links lead somewhere.

Each Python block runs in a process of its own. The line `<!-- ranks: 2 -->` before a block gives it two.
"""

import contextlib
import json
import os
import re
import runpy
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from ds_attn.config.deepspeed_json import load_config
from ds_attn.config.section import parse_section
from tests.ranks import run_ranks

with contextlib.suppress(ImportError):
    import transformers.models.llama.modeling_llama  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(language):
    for page in PAGES:
        ranks = 1
        for token in tokens_of(page):
            if token.type == "fence" and token.info == language:
                yield pytest.param(token.content, ranks, id=f"{page.name}:{token.map[0] + 1}")
            asked = re.fullmatch(r"<!-- ranks: (\d+) -->\s*", token.content)
            ranks = int(asked[1]) if asked else 1


def run_script(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.distributed
@pytest.mark.parametrize(("code", "ranks"), list(blocks("python")))
def test_python_runs(code, ranks, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    run_ranks(ranks, run_script, tmp_path / "example.py")


def test_json_settings_are_accepted():
    configs = [json.loads(block.values[0]) for block in blocks("json") if '"ds_attn"' in block.values[0]]
    assert configs
    for config in configs:
        parse_section(load_config(config)["ds_attn"])


def anchors_of(page):
    """As GitHub makes them from headings."""
    tokens = tokens_of(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = page.parent / unquote(address.path) if address.path else page
    if address.fragment and target.suffix == ".md" and target.exists():
        return unquote(address.fragment) in anchors_of(target)
    return target.exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    links = [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]
    assert [link for link in links if not leads_somewhere(page, link)] == []

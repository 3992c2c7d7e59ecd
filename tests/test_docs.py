"""The docs' examples run, their links lead somewhere, and they leave out no public name."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import strata_tiers
from strata_tiers.cli import commands
from strata_tiers.config.flags import FLAGS

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_the_examples_run(page, tmp_path):
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^):#]+)[#)]", text)]
    assert links
    assert [(page, link) for page, link in links if not ((ROOT / page).parent / link).exists()] == []


def anchors(text):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_to_a_heading():
    broken = []
    for page, text in PAGES.items():
        for link, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", text):
            target = ((ROOT / page).parent / link) if link else ROOT / page
            if anchor not in anchors(target.read_text("utf-8")):
                broken.append(f"{page}: {link}#{anchor}")
    assert broken == []


def test_the_index_lists_every_page():
    pages = [Path(page).name for page in PAGES if not page.endswith("README.md")]
    assert [page for page in pages if f"]({page})" not in PAGES["docs/README.md"]] == []


def test_the_source_files_that_the_docs_name_exist():
    named = {name for text in PAGES.values() for name in re.findall(r"`([\w/]+\.(?:py|cu|cpp))`", text)}
    files = [
        path.as_posix() for top in ("strata_tiers", "native", "tests", "bench") for path in (ROOT / top).rglob("*")
    ]
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_public_name_is_documented():
    keys = [item.name for item in dataclasses.fields(strata_tiers.Config)]
    for page, names in [
        ("api", strata_tiers.__all__),
        ("configuration", [*keys, *FLAGS]),
        ("command-line", commands.commands),
    ]:
        assert [name for name in names if f"`{name}" not in PAGES[f"docs/{page}.md"]] == []

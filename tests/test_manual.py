"""The manual's commands and snippets run and print what it says, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.samples import ROOT
from unrace.programs.policy import settings
from unrace.sources.saved import read_entries

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
TASK_AND_REFERENCE_PAGES = (
    "architecture",
    "check",
    "running",
    "ci",
    "findings",
    "repair",
    "commands",
    "api",
    "launches",
)
RUNNABLE = [page for page in PAGES if page.parent.name != "docs" or page.stem in TASK_AND_REFERENCE_PAGES]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [body for kind, body in FENCE.findall(page.read_text(encoding="utf-8")) if kind == language]


def pages_with(language):
    pages = [page for page in RUNNABLE if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(ROOT)) for page in pages])


def as_pattern(shown):
    """A line of `...` stands for any lines, and `...` within a line for any text."""
    return "".join(
        r"(?:.*\n)*?" if line.strip() == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Looks like the root of a clone, but what a command writes there is thrown away."""
    for name in ("examples", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("UNRACE_CACHE_DIR", os.path.join(os.environ["UNRACE_TEST_CACHE"], "unrace"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.mark.nvcc
@pages_with("console")
def test_commands_print_what_the_page_shows(page, checkout):
    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, _, shown = step.replace("\\\n", "").partition("\n")
        if command.startswith("pip install"):
            continue  # test_install.py and .ci/run do these
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode in (0, 1, 3), done.stderr
        assert re.fullmatch(as_pattern(shown), done.stdout), f"$ {command}\n{done.stdout}{done.stderr}"


@pages_with("python")
def test_snippets_run_and_their_assertions_hold(page, checkout):
    for number, snippet in enumerate(blocks(page, "python")):
        Path(f"snippet{number}.py").write_text(snippet, encoding="utf-8")
        runpy.run_path(os.path.abspath(f"snippet{number}.py"))


def test_the_sample_launch_is_valid():
    (sample,) = blocks(ROOT / "docs" / "launches.md", "json")
    (entry,) = read_entries(sample, "launch.json")
    assert (entry.file, entry.options["args"][4]) == ("gemm.cu", 192)


def test_the_sample_settings_are_valid(tmp_path):
    for sample in (
        block for name in ("commands", "ci") for block in blocks(ROOT / f"docs/{name}.md", "toml")
    ):
        (tmp_path / "pyproject.toml").write_text(sample)
        assert settings.load(tmp_path).severity["wgmma-serialized"] == "ignore"


def test_the_page_of_codes_is_current():
    generated = runpy.run_path(str(ROOT / "docs" / "generate_codes.py"))["page"]()
    assert (ROOT / "docs" / "codes.md").read_text(encoding="utf-8") == generated, "run docs/generate_codes.py"


def prose(page):
    """Without code, fenced or indented."""
    return re.sub(r"(?m)^ {4}.*", "", FENCE.sub("", page.read_text(encoding="utf-8")))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in prose(PAGES[0])
    ] == []

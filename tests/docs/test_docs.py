"""The docs agree with the code: quotations, worked examples, links, flags and test names."""

import doctest
import importlib
import inspect
import re
import runpy
import shlex
import sys
import textwrap
from dataclasses import fields
from functools import cache
from unittest.mock import patch

import pytest
import torch

from support import cli
from support.commands import SCRIPTS
from support.rows.reading import PROJECT

PAGES = [*PROJECT.glob("*.md"), *sorted(PROJECT.glob("docs/*/*.md"))]
MANUAL = [page for page in PAGES if page.name != "CHANGELOG.md"]  # which names what is gone
CHAPTERS = [page for page in PAGES if page.name[0].isdigit() or page.name == "break-it.md"]
FENCE = re.compile(r"^(?:<!-- from (\S+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OTHER_PROGRAMS_FLAGS = {"--help", "--config", "--cpu", "--solutions", "--no-deps", "--no-python"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
each_chapter = pytest.mark.parametrize("page", CHAPTERS, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


@cache
def settings_of(script):
    """The class that the script hands to run_script, or None."""
    if "run_script(" not in read(PROJECT / script):
        return None
    with patch.object(cli, "run_script") as run_script:
        runpy.run_path(str(PROJECT / script), run_name="__main__")
    return run_script.call_args.args[1]


@each_chapter
def test_quoted_code_is_the_source(page):
    quotes = [
        (file, code) for file, language, code in FENCE.findall(read(page)) if language == "python"
    ]
    assert quotes
    for file, code in quotes:
        assert file, f"no <!-- from FILE --> above:\n{code}"
        lines, size = read(PROJECT / file).splitlines(keepends=True), code.count("\n")
        stretches = ("".join(lines[i : i + size]) for i in range(len(lines)))
        assert code in map(textwrap.dedent, stretches), f"{file} no longer has:\n{code}"


@each_chapter
@pytest.mark.usefixtures("gpt2_tokenizer")  # or an example prints a note about the download
def test_the_worked_examples_give_what_is_shown(page):
    session = "\n".join(
        code for _, language, code in FENCE.findall(read(page)) if language == "pycon"
    )
    examples = doctest.DocTestParser().get_doctest(session, {}, page.name, str(page), 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    torch.set_printoptions(profile="default")
    assert attempted
    assert not failed


@each_page
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, link


def test_every_page_and_picture_is_linked():
    everything = "".join(map(read, PAGES))
    for path in [*PROJECT.glob("docs/*/*.md"), *PROJECT.glob("docs/images/*")]:
        assert re.search(rf"[(/]{re.escape(path.name)}[)#]", everything), path.name


@each_page
def test_every_command_parses(page, monkeypatch):
    lines = [line for _, _, code in FENCE.findall(read(page)) for line in code.splitlines()]
    for line in [*lines, *re.findall(r"`(python [^`]+)`", prose(page))]:
        if found := re.match(r"(?:python|torchrun.*?|accelerate.*?) (\S+\.py)(.*)", line):
            script, flags = found.groups()
        elif found := re.match(r"python -m ((?:benchmarks|tool_use)\.\w+)(.*)", line):
            script, flags = f"{found[1].replace('.', '/')}.py", found[2]
        elif found := re.match(r"fine-tune-llm (\w\S*)(.*)", line):
            script, flags = SCRIPTS[found[1]][0], found[2]
        else:
            continue
        if settings := settings_of(script):
            words = shlex.split(re.sub(r"--config \S+", "", flags), comments=True)
            monkeypatch.setattr(sys, "argv", [script, *words])
            with patch("support.settings.find_spec"):  # the extras need not be installed
                assert isinstance(cli._parse(settings, None), settings), line


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_flag_file_and_test_that_is_named_exists(page):
    every = filter(None, (settings_of(path.name) for path in PROJECT.glob("*.py")))
    flags = {f"--{field.name}".replace("_", "-") for each in every for field in fields(each)}
    tests = "".join(map(read, PROJECT.glob("tests/**/*.py")))
    for span in re.findall(r"`([^`]+)`", prose(page)):
        assert set(re.findall(r"(?<!\S)--[a-z][\w-]*", span)) <= flags | OTHER_PROGRAMS_FLAGS, span
        if re.fullmatch(r"[\w/]+\.py", span):
            assert (PROJECT / span).is_file(), span
        if re.fullmatch(r"(docs|support|tests)/[\w/]*(\.jsonl)?", span):
            assert (PROJECT / span).exists(), span
        if re.fullmatch(r"test_\w+", span):
            assert f"def {span}(" in tests, span


def test_the_calls_in_the_reference_have_their_real_signatures():
    page = read(PROJECT / "docs" / "reference" / "python.md")
    calls = re.findall(r"^\| `(\w+)\.(\w+)(\(.*?\))` \|", page, re.MULTILINE)
    assert len(calls) == page.count("\n| `")
    for module, name, shown in calls:
        real = inspect.signature(getattr(importlib.import_module(module), name))
        bare = [each.replace(annotation=each.empty) for each in real.parameters.values()]
        assert shown == str(inspect.Signature(bare)).replace("'", '"'), name

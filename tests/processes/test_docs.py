"""The docs hold: a page's Python runs as one program, its commands exist, and its links lead somewhere."""

import re
import shlex

import pytest

import teletensor as tt
from teletensor.__main__ import main
from tests.support.docs import blocks_of, code_of
from tests.support.helpers import ROOT, environment, process

PAGES = [str(page.relative_to(ROOT)) for page in sorted(ROOT.glob("docs/*.md")) if code_of(page)]
PAGES.remove("docs/clusters.md")  # It starts Ray, and so runs with the tests of that.
PAGES.remove("docs/pytorch.md")  # Likewise for torch.
MANUAL = {page: page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def workers(folder):
    """The same as a session without a cluster would start."""
    with tt.LocalCluster(data_dir=folder) as cluster:
        yield cluster


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, workers, folder):
    with process("-c", code_of(page), env=environment(workers), cwd=folder) as child:
        assert child.wait() == 0


def test_the_readme_shows_the_quick_start_example():
    *_, with_numpy = blocks_of("README.md")
    assert with_numpy == (ROOT / "examples/quick_start.py").read_text("utf-8")
    with process("-c", with_numpy) as child:
        assert child.communicate()[0].endswith("task:1/device:CPU:0 513.0\n")


def test_the_commands_have_the_flags_and_targets_that_are_shown():
    blocks = [block for text in MANUAL.values() for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)]
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", "").splitlines()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    checked = [words for words in lines if words[:1] in (["teletensor"], ["make"])]
    assert len(checked) > 8
    for program, command, *arguments in checked:
        if program == "make":
            assert command in targets
        else:
            flags = {flag for option in main.commands[command].params for flag in option.opts}
            assert {word.partition("=")[0] for word in arguments if word.startswith("--")} <= flags


def test_links_lead_to_files_and_headings():
    links = [(page, link) for page, text in MANUAL.items() for link in re.findall(r"\]\(([\w./#-]+)\)", text)]
    assert len(links) > 100
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), (page, link)
        headings = re.findall(r"^#+ (.*)", MANUAL[target], re.MULTILINE) if anchor else [""]
        assert anchor in {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}, (page, link)
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= {
        link for page, link in links if page.parent == ROOT
    }


def test_the_guarantees_name_tests_that_exist():
    defined = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text("utf-8")))
    assert len(named) > 50
    assert named <= defined

"""The code in the docs runs, their links lead somewhere, and the reference is complete."""

import re
from importlib import import_module
from pathlib import Path

import pytest
from mlagents_envs.environment import UnityEnvironment

from torchrl_groupstack.standin import write_build

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = sorted(ROOT.glob("tests/released/*.md"))


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def title(page):
    return f"released-{page.name}" if page in RELEASED else page.name


@pytest.mark.parametrize("page", [*filter(blocks, PAGES), *RELEASED], ids=title)
def test_the_code_runs(page, tmp_path, monkeypatch, free_port):
    write_build("ball", tmp_path, name="3DBall")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(UnityEnvironment, "BASE_ENVIRONMENT_PORT", free_port)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=title)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_reference_lists_exactly_the_public_names():
    listed = set()
    for row in re.findall(
        r"^\| (the package|`[a-z]+`) \| (.*?) \|",
        PAGES[0].with_name("docs").joinpath("reference.md").read_text("utf-8"),
        re.MULTILINE,
    ):
        module = "torchrl_groupstack" + ("" if row[0] == "the package" else f".{row[0].strip('`')}")
        listed.update((module, name) for name in re.findall(r"`(\w+)`", row[1]))
    exporters = [
        path
        for path in ROOT.glob("torchrl_groupstack/**/*.py")
        if "__all__" in path.read_text("utf-8")
    ]
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in exporters
    ]
    assert listed == {
        (module, name) for module in modules for name in import_module(module).__all__
    }

"""A MkDocs hook that adds the README, the changelog and the docstring of every public name."""

from pathlib import Path

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PUBLIC = ("", ".testing", ".unity", ".parallel", ".training", ".learn", ".standin", ".errors")


def api():
    package = griffe.load("torchrl_groupstack", search_paths=[ROOT])
    lines, seen = ["# API"], set()
    for module in (package[name[1:]] if name else package for name in PUBLIC):
        lines.append(f"## {module.path}")
        for name in sorted(set(module.exports) - seen, key=str.lower):
            lines.append(f"::: {module.path}.{name}\n    options:\n      heading_level: 3")
        seen.update(module.exports)
    return "\n\n".join(lines)


def on_files(files, config):
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    files.append(File.generated(config, "api.md", content=api()))
    return files


def on_page_content(html, page, **_):
    if "<blockquote>\n<blockquote>" in html:  # Markdown's reading of `>>>`
        raise PluginError(f"{page.url} shows code as prose. Put it under `Examples:`.")

"""The hooks by which MkDocs adds the README, the changelog, and the reference from the code."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import click
import griffe
from mkdocs.structure.files import File, Files

import tl_trajectory as tlt
from tl_trajectory.cli import main

ROOT = Path(__file__).parents[1]
OUTSIDE = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}


def on_files(files: Files, config: Any) -> Files:
    for page, source in OUTSIDE.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        text = re.sub(r"\[([^]]*)\]\(notebooks\)", r"\1, in the folder `notebooks/`", text)
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **unused: Any) -> str:
    markdown = markdown.replace("](../CHANGELOG.md", "](changelog.md")
    generate = {"reference.md": functions, "cli.md": commands}.get(page.file.src_uri)
    return markdown.rpartition("`make docs`")[0] + generate() if generate else markdown


def public() -> dict[str, Any]:
    """Everything that can be called, by name."""
    named = {name: getattr(tlt, name) for name in tlt.__all__ if name != "plot"}
    named |= {f"Prompt.{name}": getattr(tlt.Prompt, name) for name in vars(tlt.Prompt) if name[0] != "_"}
    named["Edit.hooks"] = tlt.SkipBlocks.hooks
    named = dict(sorted(named.items(), key=lambda item: item[0].lower()))
    named |= {f"plot.{name}": getattr(tlt.plot, name) for name in tlt.plot.__all__}
    return {name: item for name, item in named.items() if callable(item) and not name.endswith(("Error", "Warning"))}


def functions() -> str:
    return "\n\n".join(f"## {name}\n\n{_signature(name, item)}\n\n{_prose(item)}" for name, item in public().items())


def _signature(name: str, item: Any) -> str:
    signature = inspect.signature(item)
    bare = [own.replace(annotation=own.empty) for own in signature.parameters.values() if own.name != "self"]
    call = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    return f"```python\n{textwrap.fill(call, 90, subsequent_indent='    ', break_long_words=False)}\n```"


def _prose(item: Any) -> str:
    paragraphs = []
    for section in griffe.Docstring(inspect.getdoc(item) or "").parse("google", warnings=False):
        if isinstance(section.value, str):
            paragraphs.append(section.value)
        elif isinstance(section.value, list):
            paragraphs.append(
                "\n".join(f"- `{own.name}`: {' '.join(own.description.split())}" for own in section.value)
            )
        else:
            paragraphs.append(f"```python\n{section.value.contents}\n```")
    return "\n\n".join(paragraphs)


def commands() -> str:
    parent = click.Context(main, info_name="tl-trajectory", terminal_width=96, max_content_width=96)
    pages = {name: own.get_help(click.Context(own, parent, name)) for name, own in sorted(main.commands.items())}
    return "\n\n".join(f"### {name}\n\n```text\n{text}\n```" for name, text in pages.items())

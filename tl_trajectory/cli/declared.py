"""Flags from the signatures and docstrings of the public functions.

They are read from the source, since importing it would make ``--help`` wait for torch.
"""

import ast
import re
from functools import cache
from importlib import resources
from typing import NamedTuple

PACKAGE = resources.files("tl_trajectory")
ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


class Parameter(NamedTuple):
    """An argument, with its annotation and its default as they are written; None where it has no default."""

    name: str
    annotation: str
    default: str | None


@cache
def _modules() -> dict[str, str]:
    stub = ast.parse((PACKAGE / "__init__.pyi").read_bytes())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    return {node.names[0].name: node.module or "" for node in imports} | {"Settings": "work.settings"}


@cache
def _definition(name: str) -> ast.FunctionDef | ast.ClassDef:
    module = ast.parse(PACKAGE.joinpath(_modules()[name].replace(".", "/") + ".py").read_bytes())
    return next(node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)


def parameters(name: str) -> dict[str, Parameter]:
    """Those of a public function, or the fields of `Settings`."""
    definition = _definition(name)
    if isinstance(definition, ast.ClassDef):
        fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
        found = [(ast.unparse(node.target), node.annotation, node.value) for node in fields]
    else:
        given = definition.args
        defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
        pairs = zip([*given.args, *given.kwonlyargs], defaults, strict=True)
        found = [(argument.arg, argument.annotation or argument, default) for argument, default in pairs]  # type: ignore[misc]
    return {
        own: Parameter(own, ast.unparse(kind), ast.unparse(default) if default else None)
        for own, kind, default in found
    }


def purpose(name: str) -> str:
    """The first paragraph of a function's docstring."""
    return (ast.get_docstring(_definition(name)) or "").partition("\n\n")[0].replace("`", "")


def meaning(name: str, argument: str, depth: int = 2) -> str:
    """What a docstring says of an argument. Where it refers to another function, that one's."""
    docstring = ast.get_docstring(_definition(name)) or ""
    text = dict(ENTRY.findall(docstring)).get(argument, "")
    if depth and (not text or text.startswith("See `")):
        others = [other for other in re.findall(r"`(\w+)`", text or docstring) if other in _modules()]
        theirs = next(filter(None, (meaning(other, argument, depth - 1) for other in others)), "")
        text = theirs + re.sub(r"^See `\w+`\.", "", text)
    return " ".join(text.replace("`", "").split())

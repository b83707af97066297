"""Edits, as far as flags can say them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tl_trajectory as tlt

from ..errors import listing
from .flags import Flags, integers, position, together

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ..edits.base import Edit

PLACE = re.compile(r"(?P<what>.+?):(?P<layers>[-\d.,]+)(:(?P<scale>[^:@]+))?(@(?P<position>.+))?")
PARTS = "such as mlp:2-4, attention:9.6,9.9 for heads, or mlp:3.17@subject[-1],decision for a neuron at two positions"


def place(text: str) -> tuple[str, str, Flags]:
    """``WHAT:LAYERS[:SCALE][@POSITIONS]`` as typed, what it names, and the other arguments of an edit."""
    if not (match := PLACE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a place {PARTS}.")
    arguments: Flags = {"layers": by_layer(match["layers"]) if "." in match["layers"] else integers(match["layers"])}
    if match["position"]:
        names = list(map(position, match["position"].split(",")))
        arguments["position"] = names if len(names) > 1 else names[0]
    return text, match["what"], arguments | ({"scale": float(match["scale"])} if match["scale"] else {})


def by_layer(text: str) -> dict[int, list[int]]:
    """``9.6,9.9`` as heads or neurons by layer."""
    members: dict[int, list[int]] = {}
    for name in text.split(","):
        if not (match := re.fullmatch(r"(\d+)\.(\d+)", name)):
            raise ValueError(f"{name!r} is no head or neuron such as 9.6.")
        members.setdefault(int(match[1]), []).append(int(match[2]))
    return members


editing = together(
    click.option("--delete-span", multiple=True, help="Delete this span; repeat."),
    click.option("--mask-span", multiple=True, type=position, help="Mask this span or token index; repeat."),
    click.option("--skip-blocks", type=integers, help="Skip these blocks, such as 16-19."),
    click.option("--noise", help="Add noise to the embeddings of this span."),
    click.option("--ablate", multiple=True, type=place, help=f"Write zeros at a place {PARTS}; repeat."),
    click.option("--mean-ablate", multiple=True, type=place, help="Write the mean over the prompts at such a place."),
    click.option("--substitute", multiple=True, type=place, help="Write the --paired-column's activation there."),
    click.option("--edit-align", type=click.Choice(["end", "spans", "pooled"]), help="How edits pair tokens."),
    click.option(
        "--circuit", help="Keep only the edges of this result or JSON file; the rest carry the --paired-column."
    ),
    click.option("--project-out", multiple=True, type=place, help="Remove a direction, such as vector.npy:3-5@all."),
    click.option(
        "--steer",
        multiple=True,
        type=place,
        help="Add a vector times a scale, such as vector.npy:15:-2. A result of find-direction serves as the file.",
    ),
)


def edits_of(flags: Flags, prompts: "list[tlt.Prompt]", seed: int) -> "Iterator[tuple[str, Edit]]":
    """Each edit after its flag as it was typed, in the order of the flags above, which are removed."""
    yield from ((f"delete-span {name}", tlt.DeleteSpan(name)) for name in flags.pop("delete_span"))
    yield from ((f"mask-span {name}", tlt.MaskSpan(name)) for name in flags.pop("mask_span"))
    if "skip_blocks" in flags:
        yield f"skip-blocks {listing(flags['skip_blocks'])}", tlt.SkipBlocks(flags.pop("skip_blocks"))
    if "noise" in flags:
        yield f"noise {flags['noise']}", tlt.Noise(flags.pop("noise"), seed=seed)
    align = flags.pop("edit_align", None)

    def placed(name: str, make: Callable[..., "Edit"], **arguments: object) -> "Iterator[tuple[str, Edit]]":
        for text, what, where in flags.pop(name):
            if "scale" in where and name != "steer":
                raise click.UsageError("Only --steer takes a scale.")
            first = _vector(what) if name in ("project_out", "steer") else what
            yield f"{name.replace('_', '-')} {text}", make(first, **arguments, **where)

    yield from placed("ablate", tlt.Ablate)
    yield from placed("mean_ablate", tlt.Ablate, reference=prompts, align=align)
    yield from placed("substitute", tlt.Substitute, source="paired", align=align)
    if "circuit" in flags:
        yield f"circuit {flags['circuit']}", tlt.Circuit(flags.pop("circuit"), "paired", align=align)
    yield from placed("project_out", tlt.ProjectOut)
    yield from placed("steer", tlt.Steer)


def _vector(path: str) -> "ArrayLike":
    import numpy as np

    if Path(path).suffix != ".npy":
        return tlt.load(path)
    try:
        return np.asarray(np.load(path))
    except (OSError, ValueError, EOFError) as error:
        raise click.ClickException(f"{path} is no array of numbers that numpy.save wrote: {error}") from None

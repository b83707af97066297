"""Edits, as far as flags can say them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

import tl_trajectory as tlt

from ..errors import listing
from .flags import SEVERAL, Flags, integers, position, take, together

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from ..edits.base import Edit
    from ..edits.sources import AnySource, Sources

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
    click.option("--source-model", help="Read the source in this model. Without source prompts, each is its own."),
    click.option("--source-layer", type=int, help="Read the source in this block, likewise."),
    click.option("--source-position", type=position, **SEVERAL, help="Read the source there, likewise; repeat."),
    click.option("--source-array", help="Write this .npy file's activation, in place of a source prompt's."),
    click.option("--along", help="Overwrite only along the directions of a .npy file, or of find-direction's result."),
    click.option("--edit-align", type=click.Choice(["end", "spans", "pooled"]), help="How edits pair tokens."),
    click.option(
        "--circuit", help="Keep only the edges of this result or JSON file; the rest carry the --paired-column."
    ),
    click.option("--project-out", multiple=True, type=place, help="Remove a direction, such as vector.npy:3-5@all."),
    click.option(
        "--steer",
        multiple=True,
        type=place,
        help="Add a vector times a scale, such as vector.npy:15:-2. A result of find-direction serves as the file. "
        "experts:3.5:0.2 adds to an expert's weight.",
    ),
)


ELSEWHERE = ("source_model", "source_layer", "source_position")


def flagged_source(flags: Flags, prompts: "Sources | None") -> "AnySource | None":
    """The source of --substitute and of a map: these prompts, as the --source flags change them."""
    place = {name.removeprefix("source_"): value for name, value in take(dict(flags), ELSEWHERE).items()}
    if not flags.get("source_array"):
        return tlt.Source(prompts, **place) if place else prompts
    if place or flags.get("sources"):
        raise click.UsageError("--source-array is written as it is. Leave out the other flags for sources.")
    return cast("AnySource", array(flags["source_array"]))


def edits_of(flags: Flags, prompts: "list[tlt.Prompt]", seed: int, is_map: bool) -> "Iterator[tuple[str, Edit]]":
    """Each edit after its flag as it was typed, in the order of the flags above, which are removed.

    The flags for sources and directions also serve the command itself, if it `is_map`.
    """
    yield from ((f"delete-span {name}", tlt.DeleteSpan(name)) for name in flags.pop("delete_span"))
    yield from ((f"mask-span {name}", tlt.MaskSpan(name)) for name in flags.pop("mask_span"))
    if "skip_blocks" in flags:
        yield f"skip-blocks {listing(flags['skip_blocks'])}", tlt.SkipBlocks(flags.pop("skip_blocks"))
    if "noise" in flags:
        yield f"noise {flags['noise']}", tlt.Noise(flags.pop("noise"), seed=seed)
    align = flags.pop("edit_align", None)
    of_source = take(flags, [*ELSEWHERE, "source_array"])
    along = array(flags.pop("along")) if "along" in flags else None
    if of_source and not (is_map or flags["substitute"]):
        raise click.UsageError("The --source flags are for --substitute and patch-sweep.")
    if along is not None and not (is_map or flags["substitute"] or flags["ablate"] or flags["mean_ablate"]):
        raise click.UsageError("--along is for --ablate, --mean-ablate, --substitute and patch-sweep.")
    is_paired = not of_source or any(prompt.paired_with for prompt in prompts)
    source = flagged_source(of_source, "paired" if is_paired else None)

    def placed(name: str, make: Callable[..., "Edit"], **arguments: object) -> "Iterator[tuple[str, Edit]]":
        for text, what, where in flags.pop(name):
            if "scale" in where and name != "steer":
                raise click.UsageError("Only --steer takes a scale.")
            if (name, what) == ("steer", "experts"):
                yield f"steer {text}", _raising_experts(**where)
                continue
            first = array(what) if name in ("project_out", "steer") else what
            yield f"{name.replace('_', '-')} {text}", make(first, **arguments, **where)

    yield from placed("ablate", tlt.Ablate, along=along)
    yield from placed("mean_ablate", tlt.Ablate, reference=prompts, align=align, along=along)
    yield from placed("substitute", tlt.Substitute, source=source, align=align, along=along)
    if "circuit" in flags:
        yield f"circuit {flags['circuit']}", tlt.Circuit(flags.pop("circuit"), "paired", align=align)
    yield from placed("project_out", tlt.ProjectOut)
    yield from placed("steer", tlt.Steer)


def _raising_experts(layers: list[int] | dict[int, list[int]], **where: Any) -> "Edit":
    if not isinstance(layers, dict) or len(layers) > 1:
        raise click.UsageError("--steer takes the experts of one block, such as experts:3.5,3.6:0.2. Repeat it.")
    ((layer, experts),) = layers.items()
    return tlt.Steer(dict.fromkeys(experts, 1), layer, component="experts", **where)


def array(path: str) -> "ArrayLike":
    """A .npy file's array, or a stored result."""
    import numpy as np

    if Path(path).suffix != ".npy":
        return tlt.load(path)
    try:
        return np.asarray(np.load(path))
    except (OSError, ValueError, EOFError) as error:
        raise click.ClickException(f"{path} is no array of numbers that numpy.save wrote: {error}") from None

"""`patch_sweep`: its arguments, and the frame of its result."""

import json
from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from ...analysis.patching import PATCH_SWEEP
from ...edits.base import Edits, as_edits
from ...edits.places import COMPONENTS, WITH_HEADS, Component
from ...edits.positions import Position, as_position
from ...edits.sources import Sources, as_sources, described, described_sources, listed_sources
from ...errors import TrajectoryError, check_choice, check_count, listing, warn
from ...models.loading import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...results.schema import Layers, as_integers, objects, with_variables
from ...work.tasks import Outline, Task
from ..frames import frame_of
from ..running import run_task
from ..session import Session, open_session, require_options
from ..settings import Options, Settings
from .alignment import Align, Alignment
from .grid import Grid, Over
from .mapping import Mapper
from .paired import paired_sources
from .paths import Paths, Receivers, as_circuits
from .sources import ABSENT, Mean, Prompted, Zeros

SENDERS = ("attention", "cross_attention", "mlp")
NAMED_SOURCES = ("zeros", "mean", "paired")


def patch_sweep(
    model: ModelOrName,
    prompts: Prompts,
    component: Component,
    *,
    sources: Sources | Literal["zeros", "mean", "paired"],
    over: Over | None = "position",
    method: Literal["exact", "gradient"] = "exact",
    layers: Layers | None = None,
    width: int = 1,
    positions: Position = "all",
    align: Align | None = None,
    reference: Prompts | None = None,
    receivers: Receivers | None = None,
    audit: int = 20,
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[Options],
) -> xr.Dataset:
    """Write a source's activation into each prompt's pass, one cell of a map at a time, and see what the margin does.

    Over (prompt, layer, `over`): `shift`, the final margin after − before; NaN where a prompt has none.
    Over (layer, `over`), each with an interval over prompts: `mean_shift`; `recovery`, which is 0 at the prompts' own
    margins and 1 at their sources'; and `rank`, by the size of the mean shift, from 1.

    Args:
        model: See `trace`.
        prompts: Those that are patched, such as the corrupt ones. They need options or an answer.
        component: See `Ablate`.
        sources: Prompts, as for `Substitute`, such as the clean ones. Or ``"zeros"``, or ``"mean"``, or
            ``"paired"`` for the texts that ``read_prompts(paired_with=…)`` gave the prompts.
        over: The map's columns; None patches whole layers. Keys and values have their own heads, which may be fewer.
        method: ``"gradient"`` estimates every cell from one backward pass, and audits some: their true shifts are in
            `exact_shift`, and `audit_correlation` and `audit_error` say how well the estimates agree.
        layers: The map's rows; by default all.
        width: A cell patches this many blocks, from its layer on.
        positions: Patch only here; any position of `Ablate`.
        align: How the tokens of pairs of unequal length correspond: from the ``"end"``, or by ``"spans"``, each from
            its last token. Under ``"end"`` positions are counted from the end, −1 being the last.
        reference: The prompts of the mean, which is taken for each aligned token; by default `prompts`.
        receivers: Patches paths: the change passes through the stream and MLPs, but no other head, to the ``"logits"``
            or to inputs of some heads, such as ``{"query": {9: [6, 9], 10: [0]}}``.
        audit: How many cells of each prompt ``"gradient"`` also patches exactly.
        seed: For the audit.
        edits: Applied in every pass of a prompt. Sources run without them, so with `Noise` and the prompts as their own
            sources this is causal tracing.
        **options: See `trace`.

    Example:
        >>> clean = tlt.Prompt("Mary is the", ["yes", "no"], "yes")
        >>> corrupt = tlt.Prompt("John is the", ["yes", "no"], "yes")
        >>> grid = tlt.patch_sweep(model, corrupt, "residual_pre", sources=clean)
        >>> round(float(grid.recovery.sel(layer=0).sum()), 2)
        1.0
    """
    _check_choices(component, over, method, align, width, audit)
    _refuse_misspelt(sources)
    prompts = as_prompts(prompts)
    require_options(prompts, "patch_sweep")
    edits = as_edits(edits)
    settings = Settings.of(options, prompts)
    positions = as_position(positions)
    layers = None if layers is None else as_integers("layers", layers)
    kind = sources if isinstance(sources, str) and sources in ("zeros", "mean") else "prompts"
    if reference is not None and kind != "mean":
        raise TrajectoryError('reference= is for sources="mean".')
    is_paired = isinstance(sources, str) and sources == "paired"
    checked_sources = as_sources(paired_sources(prompts) if is_paired else sources)
    references = prompts if reference is None else as_prompts(reference)
    circuits = None if receivers is None else as_circuits(receivers)
    if circuits is not None and (component not in SENDERS or method != "exact" or width != 1):
        raise TrajectoryError(f"A path is patched exactly, from one block's {listing(SENDERS)}. Leave out receivers=.")
    if settings.position is not None and positions == "all" and over in ("head", None):
        warn(
            "position= is where the answer is read, so every position is patched. To patch only some, pass positions=."
        )
    descriptions = {
        "zeros": "zeros",
        "mean": f"mean of {described(references)}",
        "prompts": described_sources(checked_sources),
    }

    def build(model: Model) -> Task:
        needs_rows = "patterns are patched" if component == "pattern" else ""
        session = open_session(model, prompts, settings, edits, needs_rows=needs_rows)
        grid = Grid.of(session, component, over, positions, layers, width, from_the_end=align == "end")
        source_prompts = references if kind == "mean" else listed_sources(checked_sources)
        alignment = _alignment(session, align, over, positions, source_prompts)
        if kind == "prompts":
            values: Zeros = Prompted(session, checked_sources, alignment)
        else:
            values = Mean(session, references, alignment) if kind == "mean" else Zeros(session)
        _check_pairs(grid, values, component)
        paths = None if circuits is None else Paths(session, circuits)
        mapper = Mapper(grid, values, paths, audit if method == "gradient" else None, seed)
        frame = frame_of(
            session,
            "patch_sweep",
            PATCH_SWEEP.variables,
            component=component,
            over=over or "",
            method=method,
            width=width,
            positions=repr(positions),
            align=alignment.rule,
            sources=descriptions[kind],
            receivers="" if circuits is None else json.dumps(circuits or "logits"),
            audit=mapper.audit or 0,
            seed=seed,
        )
        n_patches, cost = mapper.work()
        n_passes = (cost / session.lengths()).sum()
        note = f"{n_patches:,} patches of {len(cost):,} prompt(s): about the work of {n_passes:,.0f} forward passes"
        size = 16 * len(grid.windows) * len(grid.columns) + 100
        return Task(Outline(_with_axes(frame, grid), session.order(), cost, size, note), mapper.compute)

    return run_task(model, settings, build)


def _check_choices(component: str, over: str | None, method: str, align: str | None, width: int, audit: int) -> None:
    check_choice("component", component, COMPONENTS)
    check_choice("over", over, ("position", "span", "head", None))
    check_choice("method", method, ("exact", "gradient"))
    check_choice("align", align, ("end", "spans", None))
    check_count("width", width)
    check_count("audit", audit, 5)
    if over == "head" and component not in WITH_HEADS:
        raise TrajectoryError(f"Only attention has heads, but the component is {component!r}. Pass another over=.")


def _refuse_misspelt(sources: object) -> None:
    """Any other string is the text of a source, so a slip such as "zero" would be patched in without a word."""
    if not isinstance(sources, str) or sources in NAMED_SOURCES or len(sources.split()) != 1:
        return
    raise TrajectoryError(
        f"sources={sources!r} is not known. Use one of {listing(map(repr, NAMED_SOURCES))}. "
        f"For a source with that text, pass tlt.Prompt({sources!r})."
    )


def _alignment(
    session: Session, align: Align | None, over: Over | None, positions: Position, others: Sequence[Prompt]
) -> Alignment:
    """Spans and named positions say by themselves what corresponds."""
    if align is not None:
        return Alignment(session.net, align, positions)
    if over == "span" and all(prompt.spans for prompt in others):
        return Alignment(session.net, "spans", positions)
    return Alignment(session.net, "start" if positions == "all" else "named", positions)


def _check_pairs(grid: Grid, sources: Zeros, component: str) -> None:
    partly = []
    for pair in sources.pairs:
        name = pair.encoded.prompt.name
        source_rows = pair.source_rows[grid.wanted(pair.encoded)]
        if (source_rows == ABSENT).all():
            raise TrajectoryError(f"No token of {name} that is to be patched has a counterpart in its source.")
        if (source_rows == ABSENT).any():
            partly.append(pair.encoded.prompt.id)
        needs_equal_lengths = component == "pattern" and not grid.session.net.single_step
        if needs_equal_lengths and sources.lengths(pair) - {len(pair.source_rows)}:
            raise TrajectoryError(f"{name} and its source differ in length, so no pattern fits both.")
    if partly:
        warn(f"In {len(partly)} prompt(s), tokens with no counterpart in the source stay unpatched: {listing(partly)}.")


def _with_axes(frame: xr.Dataset, grid: Grid) -> xr.Dataset:
    frame = frame.rename(position="decision_position").assign_coords(layer=list(grid.windows))
    if grid.over is None:
        return frame
    frame = frame.assign_coords({grid.over: objects(grid.columns) if grid.over == "span" else np.array(grid.columns)})
    if grid.over != "position" or grid.session.net.single_step:
        return frame
    tokenizer = grid.session.scene.encoder.tokenizer
    tokens = np.full((frame.sizes["prompt"], len(grid.columns)), "", object)
    for row, encoded in zip(tokens, grid.session.encoded, strict=True):
        columns = slice(-len(encoded.ids), None) if grid.columns[0] < 0 else slice(len(encoded.ids))
        row[columns] = [tokenizer.decode([token]) for token in encoded.ids.tolist()]
    return with_variables(frame, {"token": (("prompt", "position"), tokens)})

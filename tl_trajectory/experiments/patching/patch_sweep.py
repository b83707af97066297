"""`patch_sweep`: its arguments, and the frame of its result."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from ...analysis.causal.patch_sweep import MEMBERS, PATCH_SWEEP, largest_cells
from ...edits.base import Edits, as_edits, plan_of
from ...edits.directions import Noise
from ...edits.features import Features
from ...edits.pairing import SourcePairing
from ...edits.positions import Align, Position, Positions, as_position
from ...edits.sources import HERE, AnySource, Prompted, SourceRule, source_of
from ...edits.subspaces import Along, Directions, require_whole
from ...edits.units import COMPONENTS, OWNERS, Component, Unit, members_of
from ...engine.choosing import Needs
from ...errors import TrajectoryError, check_choice, check_count, check_seed, listing, warn
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...results.schema import Array, Layers, Variables, as_integers, objects, with_variables
from ...stats.independence import count, group_numbers, groups_of_prompts, held_out
from ...work.options import AllOptions
from ...work.phases import phase_frame
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..frames import frame_of
from ..integrating import n_steps
from ..measuring import rounding_floor
from ..running import working
from ..session import Session, open_session
from .estimates import Estimator
from .grid import LARGE, Grid, Over, windows_of
from .mapping import Mapper
from .paths import Paths, Receivers, as_receivers

MOST_CHOOSING = 32  # prompts that choose the largest cells
SENDERS = ("attention", "cross_attention", "mlp")


@takes_options
def patch_sweep(
    model: ModelOrName,
    prompts: Prompts,
    component: Component | Features | Literal["knockout"],
    *,
    sources: AnySource | Literal["zeros", "mean", "paired"] | None = None,
    over: Over = "position",
    metric: MetricName | MetricFunction = "margin",
    method: Literal["exact", "gradient", "integrated"] = "exact",
    steps: int = 5,
    layers: Layers | None = None,
    width: int = 1,
    positions: Position | None = None,
    align: Align | None = None,
    reference: Prompts | None = None,
    along: Directions | None = None,
    receivers: Receivers | None = None,
    audit: int = 20,
    draws: int = 10,
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Write a source's activation into each prompt's pass, one cell of a map at a time, and measure what that does.

    Over (prompt, layer, `over`): `shift`, the metric after − before; NaN where a prompt has none.
    Over (layer, `over`), each with an interval over prompts: `mean_shift`; `recovery`, which is 0 at the prompts' own
    metric and 1 at their sources'; and `rank`, by the size of the mean shift, from 1.

    Among thousands of neurons, experts or features, some are large by luck. So the largest are chosen on some prompts,
    and their `confirmed_shift` is the mean over the others: of exact patches, unless ``audit=0``.

    Args:
        model: See `trace`.
        prompts: Those that are patched, such as the corrupt ones.
        component: See `Ablate`. Or ``"knockout"``, which takes no sources: a cell then keeps the tokens at
            `positions` from attending to those of its column.
        sources: As for `Substitute`: the clean prompts, a `Source`, an array, ``"zeros"`` or ``"mean"``.
        over: The map's columns: ``"position"``, ``"span"``, ``"head"``, ``"neuron"``, ``"expert"``, ``"feature"``,
            or None for whole layers. A list of positions, such as ``["subject[0]", "subject[-1]", "decision"]``,
            lines up prompts of any length.
        metric: ``"margin"``, ``"probability"``, ``"log_probability"``, ``"probability_difference"`` or ``"kl"``. Or a
            function of the final logits, over (prompt, vocabulary), and of the prompts, that gives a number for each.
        method: ``"gradient"`` estimates every cell from one backward pass, and suits neurons and features.
            ``"integrated"`` averages several, and suits the stream and whole MLPs. Both are audited.
        steps: The passes of ``"integrated"``, on the way from the source to the prompt.
        layers: The map's rows; by default all.
        width: A cell patches this many blocks, from its layer on.
        positions: Patch only here; any position of `Ablate`. By default ``"all"``.
        align: See `Ablate`. Under ``"end"`` positions are counted from the end, −1 being the last.
        reference: The prompts of the mean, which is taken for each aligned token; by default `prompts`.
        along: See `Ablate`. By default the map's rows are the layers that have directions.
        receivers: Patches paths: the change passes through the stream and MLPs, but no other head, to the ``"logits"``
            or to inputs of some heads, such as ``{"query": {9: [6, 9], 10: [0]}}``.
        audit: How many estimated cells of each prompt are also patched exactly. Their true shifts are in `exact_shift`,
            and `audit_correlation` and `audit_error` say how well the estimates agree.
        draws: Under `Noise`, every number is the mean over so many seeds, counted from the edit's own.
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
    over = over if isinstance(over, str | None) else as_position(over, "over")  # type: ignore[assignment]
    integrated = n_steps(method, steps, metric)
    _check_choices(component, over, method, sources, width, audit)
    check_count("draws", draws)
    check_seed(seed)
    prompts = as_prompts(prompts)
    measure = Metric.of(metric, prompts)
    edits = as_edits(edits)
    settings = Settings.of(options, prompts)
    is_everywhere_by_default = positions is None
    positions = as_position("all" if positions is None else positions, "positions")
    layers = None if layers is None else as_integers("layers", layers)
    source = source_of("zeros" if sources is None else sources, reference, prompts, anywhere=True)
    directions = Along.of(along)
    require_whole(directions, component, over in MEMBERS)
    queries = Positions(positions) if component == "knockout" else None
    where = _positions(over, "all" if queries else positions, align, source, prompts)
    by_input = None if receivers is None else as_receivers(receivers)
    if by_input is not None and (component not in SENDERS or method != "exact" or width != 1):
        raise TrajectoryError(f"A path is patched exactly, from one block's {listing(SENDERS)}. Leave out receivers=.")
    if settings.position is not None and is_everywhere_by_default and over in (*MEMBERS, None):
        raise TrajectoryError(
            "position= is where the answer is read, and positions= is where to patch. With the first, give the second "
            'too, such as positions="decision" or "all".'
        )
    n_draws = draws if any(isinstance(edit, Noise) for edit in edits) else 1
    recorded = {
        "component": str(component),
        "over": over or "" if isinstance(over, str | None) else json.dumps(over),
        "metric": measure.name,
        "method": method,
        "width": width,
        "positions": repr(positions),
        "align": where.align or ("start" if where.given == "all" else "named"),
        "sources": str(source),
        "receivers": "" if by_input is None else json.dumps(by_input or "logits"),
        "audit": 0 if method == "exact" else audit,
        "draws": n_draws,
        "seed": seed,
    } | ({"steps": steps} if integrated else {})
    recorded |= {"along": str(directions)} if directions else {}

    def prepare(model: Model) -> tuple[Mapper, xr.Dataset]:
        needs = Needs(rows="patterns are patched" if component in ("pattern", "knockout") else "")
        session = open_session(model, prompts, settings, edits, needs=needs, components=[component])
        windows = windows_of(session, component, over, layers, width)
        if directions and layers is None:
            windows = {first: own for first, own in windows.items() if directions.serves(session.scope, own)} or windows
        sites = [site for window in windows.values() for site in window]
        units = [Unit((site,)) for site in sites]
        subspace = directions.at(session.scope, sites) if directions else None
        pairing = SourcePairing(session.scope, source, where, units, asks=True, along=subspace)
        grid = Grid(session, pairing, over, windows, queries)
        reserved = [*PATCH_SWEEP.variables, grid.dim or "layer"]
        frame = _with_axes(frame_of(session, "patch_sweep", reserved, **recorded), grid)
        pairing.check(session.encoded)
        if pairing.model and source.has_gap:
            pairing.model.require_tokens(token for groups in session.groups for group in groups for token in group)
        _warn_of_equal_sources(session, pairing)
        redrawn = [[edit._redrawn(draw) for edit in edits] for draw in range(1, n_draws)]
        plans = [plan_of(own_edits, session.scope) for own_edits in redrawn]
        paths = None if by_input is None else Paths(session, by_input)
        estimator = None if method == "exact" else Estimator(grid, integrated, _embeddings(pairing, integrated, align))
        mapper = Mapper(grid, measure, plans, paths, estimator, audit, seed)
        if estimator and estimator.embeddings:
            estimator.embeddings.check(session.encoded)
        frame.attrs["rounding_floor"] = rounding_floor(session, measure)
        return mapper, _with_choosers(frame, session, seed) if grid.is_large else frame

    with working(model, settings, prepare, PATCH_SWEEP.name) as work:
        top: Array | bool = False
        if over in LARGE and method != "exact" and audit and count(groups_of_prompts(prompts, settings.groups)) > 1:
            top = largest_cells(work.phase("choosing", lambda own: _choosing(*own))["shift"].values, audit)
        return work.result(lambda own: _mapping(*own, top))


def _mapping(mapper: Mapper, frame: xr.Dataset, top: Array | bool) -> Task:
    session = mapper.grid.session
    n_patches, cost = mapper.work()
    n_passes = (cost / session.lengths()).sum()
    note = f"{n_patches:,} patches of {len(cost):,} prompt(s): about the work of {n_passes:,.0f} forward passes"
    size = (8 if mapper.grid.is_large else 16) * mapper.grid.n_cells + 100
    return Task(Outline(frame, session.order(), cost, size, note), replace(mapper, top=top).compute)


def _check_choices(component: str | Features, over: Over, method: str, sources: object, width: int, audit: int) -> None:
    is_knockout = component == "knockout"
    if not isinstance(component, Features):
        check_choice("component", component, (*COMPONENTS, "knockout"))
    if not isinstance(over, tuple):
        check_choice("over", over, ("position", "span", *MEMBERS, None))
    elif len(set(map(str, over))) < len(over):
        raise TrajectoryError(f"over={list(over)!r} names a column twice.")
    check_count("width", width)
    check_count("audit", audit, 5 if audit else 0)
    if over in MEMBERS and f"{over}s" != members_of(component):
        raise TrajectoryError(f"{OWNERS[f'{over}s']}, but the component is {component!r}. Pass another over=.")
    if is_knockout and (sources is not None or method != "exact" or over is None):
        raise TrajectoryError(
            "A knockout is exact and writes nothing. Leave out sources= and method=, and give it columns."
        )
    if sources is None and not is_knockout:
        raise TrajectoryError('sources= says what is written: source prompts, "paired", "mean" or "zeros".')


def _embeddings(pairing: SourcePairing, steps: int, align: Align | None) -> SourcePairing | None:
    """The sources' embeddings, if gradients are integrated from those.

    A decoder's start token has the same in all, and a router's choice jumps on the way from one to another. No
    embeddings lead to a source from elsewhere, or keep to a subspace.
    """
    scope = pairing.scope
    are_experts = pairing.groups[0][0].component == "experts"
    if not (steps and isinstance(pairing.source, Prompted)) or scope.net.single_step or are_experts:
        return None
    if pairing.source.place != HERE or pairing.along:
        return None
    positions = Positions("all", align or pairing.positions.align)
    return SourcePairing(scope, pairing.source, positions, [Unit(scope.wiring.sites.of("embedding"))], asks=True)


def _with_choosers(frame: xr.Dataset, session: Session, seed: int) -> xr.Dataset:
    """Some prompts choose the largest cells, which the others confirm."""
    groups = group_numbers(frame)
    if count(groups) < 2:
        return frame
    chooses = held_out(groups, min(0.5, MOST_CHOOSING / len(groups)), seed, [own.text for own in session.prompts])
    return with_variables(frame, {"chooses": (("prompt",), chooses)})


def _choosing(mapper: Mapper, frame: xr.Dataset) -> Task:
    """The estimates of those prompts. Their largest cells are then patched exactly in all."""
    choosers = np.flatnonzero(frame.get("chooses", True))

    def compute(rows: Array, tick: Tick) -> Variables:
        return {"shift": replace(mapper, audit=0).compute(choosers[rows], tick)["shift"]}

    own_frame = phase_frame(frame, frame["prompt"].values[choosers], layers=str(list(mapper.grid.windows)))
    cost = mapper.grid.session.lengths()[choosers]
    return Task(Outline(own_frame, np.arange(len(choosers)), cost, 4 * mapper.grid.n_cells), compute)


def _positions(
    over: Over, positions: Position, align: Align | None, source: SourceRule, prompts: Sequence[Prompt]
) -> Positions:
    """All that any cell patches. Columns that are named say by themselves what corresponds."""
    if isinstance(over, tuple):
        if positions != "all":
            raise TrajectoryError("A list in over= names the positions already. Leave out positions=.")
        return Positions(over, align, is_lenient=True)
    if over != "span" or positions != "all":
        return Positions(positions, align)
    groups = {id(own): own for own in source.of(prompts).values()}.values()
    have_spans = all(other.spans for own in groups for other in own)
    return Positions(positions, align or ("spans" if have_spans else None))


def _warn_of_equal_sources(session: Session, pairing: SourcePairing) -> None:
    if session.edits or not isinstance(pairing.source, Prompted) or pairing.source.place != HERE:
        return
    if equal := [own.prompt.id for own in session.encoded if np.array_equal(own.ids, pairing.scored(own).ids)]:
        warn(f"{len(equal)} source(s) equal their prompts, so patching them changes nothing: {listing(equal)}.")


def _with_axes(frame: xr.Dataset, grid: Grid) -> xr.Dataset:
    frame = frame.rename(position="decision_position").assign_coords(layer=list(grid.windows))
    if grid.dim is None:
        return frame
    are_numbers = isinstance(grid.columns, range)
    frame = frame.assign_coords({grid.dim: np.array(grid.columns) if are_numbers else objects(map(str, grid.columns))})
    if grid.over != "position" or grid.session.net.single_step:
        return frame
    tokenizer = grid.session.scope.encoder.tokenizer
    tokens = np.full((frame.sizes["prompt"], len(grid.columns)), "", object)
    for row, encoded in zip(tokens, grid.session.encoded, strict=True):
        columns = slice(-len(encoded.ids), None) if -1 in grid.columns else slice(len(encoded.ids))
        row[columns] = [tokenizer.decode([token]) for token in encoded.ids.tolist()]
    return with_variables(frame, {"token": (("prompt", "position"), tokens)})

"""The figures of each kind of result, with their titles and captions."""

# mypy checks this file before some of the figures that it names, since all of them import their package.
# mypy: disable-error-code="has-type"

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..analysis.catalog import kind_of
from ..analysis.causal.span_effects import best_effect
from ..analysis.causal.texts import score_names
from ..analysis.decisions.compare import compare
from ..analysis.decisions.contest import has_traced_margin
from ..analysis.decisions.decompose import decompose, has_terms
from ..analysis.decisions.regimes import regimes as regimes_of
from ..analysis.decisions.trace_steps import whole_chains
from ..analysis.geometry.aggregate import aggregate
from ..errors import TrajectoryError
from ..results.record import Record
from ..results.schema import Result
from ..results.selection import conditions_of
from ..stats.groups import By, Groups
from .circuits import circuit, faithfulness
from .decisions import contributions, margins, regimes, state_motion, trajectory
from .depth import early_exit, lens_fit, risk_coverage
from .directions import direction, steering, text_scores
from .geometry import (
    baselines,
    layer_gap,
    probe,
    rotation,
    similarity,
    similarity_by_layer,
    similarity_matrix,
    span_map,
)
from .interventions import heads, label_preference, margin_shift, replay, skip_sweep, span_effects, substitution
from .mixtures import experts, routing
from .patching import gradient_audit, patch_map, top_cells
from .patterns import attention
from .rows import MOST_TOKENS, steps, token_grid
from .text import span_text, top_tokens, units

MOST_PANELS = 16


@dataclass(frozen=True)
class View:
    """One figure of a kind of result. The report shows those that have a caption.

    Attributes:
        needs: A variable without which there is no such figure.
        name: Of its file; by default that of `plot`.
        drawn, options: What `plot` is given. By default it draws the result itself.
    """

    plot: Callable[..., Any]
    title: str = ""
    caption: str = ""
    needs: str = ""
    name: str = ""
    drawn: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def of(self, drawn: Any, **options: Any) -> "View":
        """The same figure of something else."""
        return replace(self, drawn=drawn, options={**self.options, **options})

    def __call__(self) -> Any:
        """Draw it, and return its axes."""
        return self.plot(self.drawn, **self.options)

    def figure(self) -> Figure:
        """Draw it, and return its figure."""
        return cast(Figure, np.ravel(self())[0].figure)


def _span_map(kind: str, title: str = "", caption: str = "") -> View:
    return View(span_map, title, caption, f"span_{kind}", f"span_{kind}", options={"kind": kind})


REGIMES = View(regimes, "Regimes", "The share of the prompts in each regime.")
MARGINS = View(margins, "Margins", "The median after each layer. The band holds the middle half of the prompts.")
STATE_MOTION = View(
    state_motion,
    "State against motion",
    "A point is one prompt in one block: its margin before the block, and the drift, the block's change of that.",
)
TERMS = View(
    contributions,
    "What moves the margin",
    "Each part's mean term, with its 95% interval. Layer 0 mostly cancels the arbitrary readout of the embeddings.",
)
STEPS = View(
    steps,
    "Chains of thought",
    "The margin by layer, if the chain is cut and the answer is asked for. Any rollouts reason on first.",
)
TOKEN_GRID = View(
    token_grid,
    "Top tokens along the first text",
    "Each layer's top token at each position, shaded by the probability of the token that does come next.",
    name="first_token_grid",
)
HEADS = View(
    heads,
    "Heads",
    "The part of the final margin that each head writes itself. Blue supports the answer, and red works against it.",
)
EXPERTS = View(
    experts,
    "Experts",
    "The part of the final margin that an expert writes itself, with its 95% interval. Blue supports the answer, and "
    "red works against it. Half of the prompts chose these experts, and the other half are shown.",
)
ROUTING = View(
    routing,
    "Routing",
    "The share of the prompts in which the router chooses an expert. Where groups are compared, these are the experts "
    "in which they differ most, with 95% intervals.",
)
ATTENTION = View(attention, "Attention", "Where the heads that rest least on the first token attend.")
MARGIN_SHIFT = View(
    margin_shift,
    "Where the runs part",
    "The mean of a run's margin minus the first's, with its 95% interval. A dotted line marks the parting layer.",
    "mean_margin_shift",
)
BASELINES = View(
    baselines,
    "Coherence",
    "An update is a block's change of all logits. Coherence is the mean cosine of the prompts' updates with their "
    "mean, allowing for the number of prompts, with its 95% interval. The other panels compare adjacent layers.",
)
ROTATION = View(
    rotation,
    "Rotation",
    "The angle between the mean updates of successive blocks, with its 95% interval. The fragile window of blocks "
    "turns most, and the critical one least. The corrected angle does not depend on the number of prompts.",
)
SPAN_COSINE = _span_map(
    "cosine", "Span map", "The cosine of the logits' mean change between two layers with the whole."
)
TOP_CELLS = View(top_cells, "Largest shifts", "With 95% intervals of value and of rank.")
GRAPH = View(circuit)  # the report draws its own, in which an edge can be chosen
AS_SHIFTS = {"value": "mean_shift"}  # which the findings give


def _of_run(run: xr.Dataset, by: By) -> Iterator[View]:
    first = run.isel(prompt=[0])
    if Record(run).rows == "steps" and whole_chains(run):
        yield STEPS
    if Record(run).rows == "tokens":
        of_first = np.flatnonzero(run["parent"].values == run["parent"].values[0])
        yield TOKEN_GRID.of(run.isel(prompt=of_first[-MOST_TOKENS // 2 :]))
    if not np.isnan(run["margin"].values).any():
        split = regimes_of(run) if by is None else by
        groups = Groups.of(run, split)
        are_few = len(groups.names) <= MOST_PANELS
        yield REGIMES.of(run, by=by)
        yield MARGINS.of(run, by=split)
        if are_few:
            yield STATE_MOTION.of(run, by=split)
        if has_terms(run):
            fields = [run["prompt"].copy(data=own[groups.index]).rename(name) for name, own in groups.fields.items()]
            yield TERMS.of(decompose(run), by=fields if are_few else None)
        yield View(trajectory, name="first_trajectory", drawn=first)
    if "head_term" in run and has_traced_margin(run):
        yield HEADS
    if "expert_direct_term" in run and has_traced_margin(run):
        yield EXPERTS
    if "expert_weight" in run:
        yield ROUTING.of(run, by=by if len(Groups.of(run, by).names) <= MOST_PANELS else None)
    if "pattern" in run:
        yield ATTENTION
    yield View(top_tokens, needs="top_token", name="first_top_tokens", drawn=first)
    if _has_geometry(run):
        pooled = aggregate(run, by=by)
        yield from (view.of(pooled) for view in (BASELINES, ROTATION, SPAN_COSINE))


def _of_runs(conditions: dict[Any, xr.Dataset], by: By) -> Iterator[View]:
    runs = conditions.values()
    if not any(np.isnan(run["margin"].values).any() for run in runs):
        yield REGIMES.of(conditions, by=by)
        yield MARGINS.of(conditions, by=by)
    with suppress(TrajectoryError):  # they are not of the same prompts
        changes = {name: compare(next(iter(runs)), run) for name, run in conditions.items()}
        if all(MARGIN_SHIFT.needs in change for change in changes.values()):
            yield MARGIN_SHIFT.of(changes)
    if all(map(has_terms, runs)) and len(runs) <= MOST_PANELS:
        yield TERMS.of({name: decompose(run) for name, run in conditions.items()})
    if all(Record(run).rows == "steps" and whole_chains(run) for run in runs):
        yield STEPS.of(conditions)
    if all(map(_has_geometry, runs)):
        without_kl = {name: run.drop_vars("kl", errors="ignore") for name, run in conditions.items()}  # not all keep it
        yield BASELINES.of({name: aggregate(run, by=by) for name, run in without_kl.items()})


def _has_geometry(run: xr.Dataset) -> bool:
    return "state" in run and run.sizes["prompt"] > 1 and run.sizes["layer"] > 2


def _of_spans(effects: xr.Dataset, by: By) -> Iterator[View]:
    yield View(span_effects, "Span effects", "Blue supports the answer, and red works against it.")
    row = np.nan_to_num(abs(effects[best_effect(effects)].values)).max(1).argmax()
    yield View(span_text, options={"prompt": effects["prompt"].values[row]})


def _of_centroids(tokens: xr.Dataset, by: By) -> Iterator[View]:
    for number, group in enumerate(tokens["group"].values):
        yield View(top_tokens, name=f"top_tokens_{number}", options={"item": group})


def _of_texts(completions: xr.Dataset, by: By) -> Iterator[View]:
    if score_names(completions):
        yield View(text_scores, "Scores", "Each score's mean over the prompts, with its 95% interval.")


# For each kind its figures, or a function of the result and of `by` that gives them.
VIEWS: dict[str, list[View] | Callable[[Any, By], Iterable[View]]] = {
    "run": _of_run,
    "terms": [TERMS],
    "comparison": [MARGIN_SHIFT],
    "completions": _of_texts,
    "span_effects": _of_spans,
    "centroid_tokens": _of_centroids,
    "sweep": [TOP_CELLS],
    "patch_sweep": [
        View(patch_map, "Patching map", "The mean shift of every cell.", options=AS_SHIFTS),
        replace(TOP_CELLS, options=AS_SHIFTS),
        View(gradient_audit, "Audit", "Some estimated shifts, against their exact ones.", "exact_shift"),
    ],
    "edge_sweep": [GRAPH],
    "circuit": [GRAPH, View(faithfulness, "Faithfulness", "By the circuit's size, with 95% intervals.")],
    "direction": [View(direction, "Direction", "The AUC at each layer, with its 95% interval.")],
    "steering_sweep": [View(steering, "Steering", "The mean shift of all prompts, with 95% intervals.")],
    "skip_sweep": [View(skip_sweep, "Skipping blocks", "For all prompts, and for the borderline ones.")],
    "substitution_sweep": [View(substitution, "Substitution", "A point is a target with one source.")],
    "order_control": [View(label_preference, "Labels", "How often each label leads, with its 95% interval.")],
    "replay": [View(replay, "Replay", "The mean margin as recorded, and with the terms exchanged.")],
    "units": [View(units, "Units", "The contexts in which each fires most, and the tokens that it promotes.")],
    "lens_fit": [View(lens_fit, "Fitted lens", "The KL divergence on held-out text, with its 95% interval.")],
    "early_exit": [
        View(early_exit, "Stopping early", "How often the leading option is correct, and how often it is final."),
        View(
            risk_coverage,
            "Foreseeing errors",
            "The errors among the prompts that a predictor trusts most. The lead is the top option's over the next, "
            "layers held is how long it has led, and steadiness is its least lead over the tail.",
        ),
    ],
    "geometry": [
        BASELINES,
        ROTATION,
        _span_map("magnitude", "Span sizes", "The length of the logits' mean change between two layers, per layer."),
        SPAN_COSINE,
        _span_map("mean"),
    ],
    "token_span_map": [
        _span_map("token_mean", "One token", "The mean change of its logit between two layers, per layer."),
        _span_map("token_variance", "Its variance", "How that change varies over the prompts."),
    ],
    "similarity": [
        View(similarity, "Similarity", "Of two samples of one group, and of different groups."),
        View(similarity_matrix, "Groups", "The cosine of each two groups' mean updates, over all layers."),
        View(layer_gap, "Where groups part", "Similarity within groups minus that between them."),
        View(similarity_by_layer, "Similarity by layer", "With 95% intervals.", "within_by_layer"),
    ],
    "probe_sweep": [View(probe, "Probe", "Its AUC, by the number of blocks that it reads.")],
}


def _by_name(views: Iterable[View]) -> dict[str, View]:
    return {view.name or view.plot.__name__: view for view in views}


def plots_of(result: Result, by: By = None) -> dict[str, View]:
    """By name, each figure of a result. `by` splits those of a run."""
    declared = VIEWS.get(kind_of(result).name, [])
    views = declared(result, by) if callable(declared) else declared
    bound = (view.of(result) if view.drawn is None else view for view in views)
    return _by_name(view for view in bound if not view.needs or view.needs in view.drawn)


def plots_of_conditions(conditions: dict[Any, Any], by: By) -> dict[str, View]:
    """The figures that set results of one kind side by side. `by` splits those of runs."""
    first, *others = conditions.values()
    if kind_of(first).name == "run":
        return _by_name(_of_runs(conditions, by))
    plots = plots_of(first)
    shared = set(plots).intersection(*map(plots_of, others))
    return {name: view.of(conditions) for name, view in plots.items() if name in shared}


def overview(result: Result | Mapping[Any, Result], *, by: By = None) -> dict[str, Figure]:
    """Draw the usual figures of any result, or of named ones of one kind, and return them by name.

    `by` splits those of a run.

    Example:
        >>> "margins" in tlt.plot.overview(run)
        True
    """
    conditions = conditions_of(result)
    plots = plots_of_conditions(conditions, by) if conditions else plots_of(cast(Result, result), by)
    if not plots:
        raise TrajectoryError("This result has no figure. tlt.summary gives its table.")
    return {name: plot.figure() for name, plot in plots.items()}


def picture(figure: Figure, suffix: str = "png", dpi: int = 160) -> bytes:
    """A figure as a file's content. A PDF embeds TrueType fonts, since publishers refuse Type 3."""
    plt.close(figure)  # so that a notebook does not show it
    buffer = io.BytesIO()
    with plt.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=suffix, dpi=dpi)
    return buffer.getvalue()

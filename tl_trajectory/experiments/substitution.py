"""The second paper's substitution, run live beside its replay."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..analysis.decomposition import decompose
from ..analysis.limits import require_memory
from ..analysis.margins import Contest, choice_leads, final_margin
from ..analysis.regimes import FLOOR
from ..analysis.replay import PAIRINGS, Pairing, pair_up, require_some, wrong_and_settled
from ..analysis.substitution import SUBSTITUTION_SWEEP
from ..edits.base import Edits, as_edits
from ..edits.places import Place, footprint, places_of
from ..engine.jobs import Effects, Patch
from ..errors import TrajectoryError, check_choice, check_count
from ..models.loading import Model, ModelOrName
from ..prompts.collection import Prompts, as_prompts
from ..prompts.hashing import digest
from ..prompts.prompt import Prompt, prompt_hash
from ..readout.measures import Decisions, Measure, Tensors
from ..readout.runs import Readout, RunSheet
from ..readout.scorers import TokenScorer, answers_of
from ..readout.sheets import Change, ScoreSheet, ignore, share_of, variants_of
from ..results.schema import Array, Layers, Variables, as_integers, objects, with_variables
from ..work.tasks import Outline, Task, Tick
from .baselines import traced_first
from .frames import frame_of
from .keeping import Keeping, prepare_run
from .running import run_task
from .session import Session, open_session, require_options
from .settings import Options, Settings

BYTES_PER_CELL = 100
PAIRS_AT_ONCE = 1024


def substitution_sweep(
    model: ModelOrName,
    component: Literal["attention", "cross_attention", "mlp"],
    layers: Layers,
    *,
    targets: Prompts = (),
    sources: Prompts = (),
    controls: Prompts = (),
    prompts: Prompts | None = None,
    run: xr.Dataset | None = None,
    n_targets: int | None = None,
    n_sources: int = 32,
    tail: int | None = None,
    floor: float = FLOOR,
    pairing: Pairing = "all",
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[Options],
) -> xr.Dataset:
    """Put each source's attention or MLP output into each target's pass, and set the result beside the replay.

    Over (prompt, source): `live_shift` and `replay_shift` of the target's final margin, NaN for pairs
    that are not run. Over `pairs`: their means, positive shares, `sign_agreement` and `correlation`,
    with intervals. A live patch carries the source's letter, while the replay carries a push toward
    whatever is correct, so the headline is the group ``same_answer``.

    Over `contrast`, `contrast_difference` sets those pairs against controls on the same targets, with intervals:
    wrong sources that chose that letter; of those, the one nearest the source in its final lead; the sources' mean,
    with each letter weighted equally; and the `frozen_shift`, for which later blocks do not react. That needs options
    of one token, and a head that is linear after one norm.

    Args:
        model: See `trace`.
        component: ``"attention"``, ``"cross_attention"`` or ``"mlp"``; patched at the decision position.
        layers: The blocks.
        targets: In the paper, the wrong prompts.
        sources: In the paper, the stable-correct prompts.
        controls: Wrong prompts. Each is a source for the targets whose answer it chose.
        prompts: In place of those three: the paper's choice is made among these.
        run: A run of `prompts`; by default they are traced first.
        n_targets: How many of the wrong prompts are drawn as targets; by default all.
        n_sources: The most sources, and controls, that are drawn.
        tail: See `stability`.
        floor: See `stability`.
        pairing: Of targets and sources; see `replay`.
        seed: For the draws and the pairing.
        edits: Applied in every pass of a target. Sources run without them.
        **options: See `trace`.

    Example:
        >>> live = tlt.substitution_sweep(model, "mlp", [2, 3], targets=prompts[:4], sources=prompts[4:8])
        >>> live.live_shift.shape
        (4, 4)
    """
    check_choice("component", component, ("attention", "cross_attention", "mlp"))
    check_choice("pairing", pairing, PAIRINGS)
    if not as_integers("layers", layers):
        raise TrajectoryError("substitution_sweep has no layers, so it would never fire.")
    edits = as_edits(edits)
    chosen = [_listed(targets), _listed(sources), _listed(controls)]
    if prompts is None:
        if run is not None or n_targets is not None:
            raise TrajectoryError("run= and n_targets= are for choosing among prompts=. Pass that too.")
        settings = Settings.of(options, chosen[0])
    elif any(chosen):
        raise TrajectoryError("Pass either prompts=, or targets= and sources=.")
    else:
        pool = as_prompts(prompts)
        settings = Settings.of(options, pool)
        if run is None:
            model, settings, run = traced_first(model, pool, edits, options, "pairs")
        chosen = _papers_choice(pool, wrong_and_settled(run, tail, floor), n_targets, n_sources, seed)
    target_prompts, source_prompts, control_prompts = chosen
    require_some(target_prompts, "target")
    require_some(source_prompts, "source")
    require_options([*target_prompts, *source_prompts, *control_prompts], "substitution_sweep")
    answers_of([*target_prompts, *source_prompts, *control_prompts])
    givers = as_prompts([*source_prompts, *control_prompts])
    require_memory(
        BYTES_PER_CELL * len(target_prompts) * len(givers),
        f"The table of {len(target_prompts):,} targets and {len(givers):,} sources",
        "Use fewer. With one source for each target, patch_sweep(over=None, positions=-1) and replay keep no table.",
    )
    control_ids = {prompt.id for prompt in control_prompts}

    def build(model: Model) -> Task:
        session = open_session(model, target_prompts, settings, edits)
        source_session = open_session(session.net, givers, settings)
        (place,) = places_of(session.scene, component, layers)
        session.plan.require_running(footprint("The substitution", [place]))
        is_control = np.array([prompt.id in control_ids for prompt in source_session.prompts])
        is_paired = _pairs(len(session.prompts), is_control, pairing, seed)
        frame = frame_of(
            session,
            "substitution_sweep",
            SUBSTITUTION_SWEEP.variables,
            sources=digest([*map(prompt_hash, givers)], len(source_prompts)),
            component=component,
            layers=str([site.layer for site in place.sites]),
            pairing=pairing,
            seed=seed,
        ).assign_coords(source=objects(prompt.id for prompt in source_session.prompts))
        can_freeze = isinstance(session.scorer, TokenScorer) and session.scene.wiring.supports("direct attribution")
        tracer = _Tracer.of(session, _Outputs(place))
        recorded = cache(lambda: record_sources(source_session, place))

        def compute(rows: Array, tick: Tick) -> Variables:
            source_run, outputs = recorded()
            kind = _kinds(frame["answer"].values[rows], source_run, is_paired[rows], is_control)
            target_of, source_of = cells = np.nonzero(kind != "")
            patches = [*zip(target_of.tolist(), (outputs[source] for source in source_of), strict=True)]
            letter_free = _letter_free_mean(source_run, outputs, is_control)
            patches += [(target, letter_free) for target in range(len(rows))]
            changes = [
                (target, Effects((Patch(place.sites, [session.encoded[rows[target]].position], values),)))
                for target, values in patches
            ]
            target_run, scores = tracer.run(rows, changes, tick)
            margin = target_run["margin"].values[:, -1]
            followed = target_run["option_rank"].values[np.arange(len(rows)), Contest.of(target_run).target]
            patched = [target for target, _ in patches]
            shifts, letter_free_shift = np.split(
                final_margin(scores, followed[patched]) - margin[patched], [len(target_of)]
            )
            by_pair = {
                "live_shift": shifts,
                "replay_shift": _total(source_run, place)[source_of] - _total(target_run, place)[target_of],
            }
            if can_freeze:
                frozen = _frozen_scores(tracer, place, rows, target_run, source_run, cells)
                by_pair["frozen_shift"] = final_margin(frozen, followed[target_of]) - margin[target_of]
            if not edits:  # a prompt in its own place changes nothing, whatever the sign of the rounding
                is_itself = frame["prompt_hash"].values[rows][target_of] == source_run["prompt_hash"].values[source_of]
                by_pair = {name: np.where(is_itself, 0, values) for name, values in by_pair.items()}
            by_pair["source_lead"] = choice_leads(source_run)[source_of]
            variables: Variables = {
                "pair": (("prompt", "source"), kind),
                "final_margin": (("prompt",), margin),
                "letter_free_shift": (("prompt",), letter_free_shift),
            }
            for name, values in by_pair.items():
                variables[name] = (("prompt", "source"), np.full(kind.shape, np.nan))
                variables[name][1][cells] = values
            return variables

        cost = session.lengths() + is_paired.sum(1)
        return Task(Outline(frame, session.order(), cost, BYTES_PER_CELL * len(givers) + 20), compute)

    return run_task(model, settings, build)


def _papers_choice(
    prompts: Sequence[Prompt], ids: tuple[list[str], list[str]], n_targets: int | None, n_sources: int, seed: int
) -> list[list[Prompt]]:
    """Wrong prompts as targets, stable-correct ones as sources, and wrong ones as controls."""
    check_count("n_targets", n_targets)
    check_count("n_sources", n_sources)
    by_id = {prompt.id: prompt for prompt in prompts}
    wrong, settled = ([by_id[id] for id in own if id in by_id] for own in ids)
    draws = ((wrong, n_targets or len(wrong)), (settled, n_sources), (wrong, n_sources))
    rng = random.Random(seed)
    return [rng.sample(pool, min(size, len(pool))) for pool, size in draws]


def _pairs(n_targets: int, is_control: Array, pairing: str, seed: int) -> Array:
    """Which targets get which of the sources that are no controls."""
    if is_control.all():
        raise TrajectoryError("Every source is too long, so none is left.")
    is_paired = np.zeros((n_targets, len(is_control)), bool)
    if pairing == "all":
        is_paired[:, ~is_control] = True
    else:
        is_paired[pair_up(n_targets, int((~is_control).sum()), pairing, seed)] = True
    return is_paired


def _listed(prompts: Prompts) -> list[Prompt]:
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # listing these would give their keys
        return as_prompts(prompts)
    listed = [prompts] if isinstance(prompts, Prompt | str) else list(prompts)
    return as_prompts(listed) if listed else []


def _kinds(answers: Array, sources: xr.Dataset, is_paired: Array, is_control: Array) -> Array:
    """Each pair's group; "" for a pair that is not run."""
    known = answers[:, None] != ""
    same = known & (answers[:, None] == sources["answer"].values)
    kind = np.where(is_paired, np.where(same, "same_answer", "other_answer"), "").astype(object)
    kind[is_control & known & ~same & (answers[:, None] == sources["prediction"].values)] = "control"
    return kind


def _total(run: xr.Dataset, place: Place) -> Array:
    """Each prompt's recorded terms, summed over the place's layers."""
    terms = decompose(run).sel(component=place.sites[0].component).values
    total: Array = terms[:, [site.layer for site in place.sites]].sum(1)
    return total


def _letter_free_mean(sources: xr.Dataset, outputs: list[Tensor], is_control: Array) -> Tensor:
    """The mean over the answers of each one's mean output."""
    answers = sources["answer"].values
    members = [np.flatnonzero(~is_control & (answers == answer)) for answer in dict.fromkeys(answers[~is_control])]
    return torch.stack([torch.stack([outputs[row] for row in rows]).mean(0) for rows in members]).mean(0)


def _frozen_scores(
    tracer: "_Tracer", place: Place, rows: Array, targets: xr.Dataset, sources: xr.Dataset, cells: tuple[Array, ...]
) -> Array:
    """Each pair's scores, if the source's outputs took the place of the target's in the last stream alone."""
    session = tracer.session
    stages = tracer.readout.stages
    assert stages is not None and isinstance(session.scorer, TokenScorer)
    later_scales = np.cumprod(stages.scales[::-1])[::-1][[site.layer for site in place.sites]]
    own, of_sources = (np.einsum("psd,s->pd", run["outputs"].values, later_scales) for run in (targets, sources))
    without_own = targets["last_stream"].values - own
    scores = [np.empty((0, session.scorer.width))]
    for first in range(0, len(cells[0]), PAIRS_AT_ONCE):
        target_of, source_of = (index[first : first + PAIRS_AT_ONCE] for index in cells)
        streams = torch.from_numpy(without_own[target_of] + of_sources[source_of])[:, None]
        table = session.scorer.table([session.encoded[row].prompt for row in rows[target_of]])
        features = session.scorer.lens.features(streams, session.net.n_layers - 1)
        scores.append(table.scores(features)[:, 0].cpu().numpy())
    return np.concatenate(scores)


class _Outputs(Measure):
    """What the place's branch wrote, and the last block's output, in a precision that loses nothing."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def measure(self, decisions: Decisions) -> Tensors:
        written = decisions.captured.values[self.place.sites[0].component]
        stacked = torch.stack([written[site.layer] for site in self.place.sites], 1)
        dtype = torch.promote_types(stacked.dtype, torch.float32)
        return {
            "outputs": (("prompt", "site", "hidden"), stacked.to(dtype)),
            "last_stream": (("prompt", "hidden"), decisions.outputs[:, -1].to(dtype)),
        }


@dataclass(frozen=True)
class _Tracer:
    """Traces prompts, and runs their patched passes as branches, which cost one token each."""

    session: Session
    readout: Readout
    frame: xr.Dataset

    @classmethod
    def of(cls, session: Session, *measures: Measure) -> "_Tracer":
        readout, frame = prepare_run(session, Keeping(), with_metadata=False)
        return cls(session, replace(readout, measures=[readout.measures[0], *measures]), frame)

    def run(self, rows: Array, changes: Sequence[Change], tick: Tick) -> tuple[xr.Dataset, Array]:
        """The run of these prompts, and the final scores of each change."""
        session = self.session
        parts = session.parts(session.rows(rows))
        variants, varied_parts = variants_of(parts, changes)
        tick = share_of(tick, len(rows), len(parts) + len(variants))
        sheet = RunSheet(self.readout, parts, tick)
        patched = ScoreSheet(session.scorer, varied_parts, session.scene.wiring.sites.of("output")[-1:], tick)
        session.runner.run([part.job for part in parts], sheet.reading, variants, patched.reading)
        frame = self.frame.isel(prompt=rows)
        return with_variables(frame, sheet.variables(frame)), patched.scores[:, 0]


def record_sources(session: Session, place: Place) -> tuple[xr.Dataset, list[Tensor]]:
    """The run of all sources, and each one's outputs over (site, 1, d)."""
    run, _ = _Tracer.of(session, _Outputs(place)).run(np.arange(len(session.prompts)), [], ignore)
    return run, list(torch.from_numpy(run["outputs"].values)[:, :, None])

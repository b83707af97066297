"""The second paper's substitution, run live beside its replay."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack, get_args

import numpy as np
import xarray as xr

from ...analysis.causal.replay import PAIRINGS, Pairing, ReplayedTerms, pair_up, require_some, wrong_and_settled
from ...analysis.causal.substitution_sweep import SUBSTITUTION_SWEEP
from ...analysis.decisions.regimes import FLOOR
from ...analysis.limits import require_memory
from ...edits.base import Edits, as_edits
from ...edits.sources import require_prompts
from ...edits.units import footprint, units_of
from ...errors import TrajectoryError, check_choice, check_count, check_seed
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import Prompt, prompt_hash
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...readout.scorers import answers_of
from ...results.schema import Array, Layers, as_integers, objects
from ...stats.independence import groups_of_prompts
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task
from ..baselines import require_own_run, traced_first
from ..measuring import measured_frame
from ..running import as_it_is, working
from ..session import open_session, require_options
from .substituting import Substituter

BYTES_PER_CELL = 100


@takes_options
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
    method: ReplayedTerms = "net",
    metric: MetricName | MetricFunction = "margin",
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[AllOptions],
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
        method: The terms that are replayed: ``"net"``, or the paper's ``"step"``; see `decompose`.
        metric: What the live shifts measure; see `patch_sweep`. Only the margin has terms that can be replayed.
        seed: For the draws and the pairing.
        edits: Applied in every pass of a target. Sources run without them.
        **options: See `trace`.

    Example:
        >>> live = tlt.substitution_sweep(model, "mlp", [2, 3], targets=prompts[:4], sources=prompts[4:8])
        >>> live.live_shift.shape
        (4, 4)
    """
    check_seed(seed)
    check_choice("component", component, ("attention", "cross_attention", "mlp"))
    check_choice("pairing", pairing, PAIRINGS)
    check_choice("method", method, get_args(ReplayedTerms))
    layers = as_integers("layers", layers)
    if not layers:
        raise TrajectoryError("substitution_sweep has no layers, so it would never fire.")
    edits = as_edits(edits)
    require_prompts("sources", sources)
    require_prompts("controls", controls)
    chosen = [_listed(targets), _listed(sources), _listed(controls)]
    if prompts is None and (run is not None or n_targets is not None):
        raise TrajectoryError("run= and n_targets= are for choosing among prompts=. Pass that too.")
    if prompts is not None and any(chosen):
        raise TrajectoryError("Pass either prompts=, or targets= and sources=.")
    pool = chosen[0] if prompts is None else as_prompts(prompts)
    settings = Settings.of(options, pool)
    if prompts is None:
        _check(*chosen)

    def build(chosen: list[list[Prompt]], traced: Mapping[str, Any] | None, model: Model) -> Task:
        target_prompts, source_prompts, control_prompts = chosen
        all_sources = as_prompts([*source_prompts, *control_prompts])
        control_ids = {prompt.id for prompt in control_prompts}
        measure = Metric.of(metric, target_prompts)
        # Pairs are matched by their answers' labels, which the compact form would replace.
        session = open_session(model, target_prompts, settings, edits, may_compact=False)
        if traced is not None:
            require_own_run(traced, session.net, "regimes")
        source_session = open_session(session.net, all_sources, session.settings, may_compact=False)
        (unit,) = units_of(session.scope, component, layers)
        session.plan.require_running(footprint("The substitution", [unit]))
        is_control = np.array([prompt.id in control_ids for prompt in source_session.prompts])
        is_paired = _pairs(len(session.prompts), is_control, pairing, seed)
        frame = measured_frame(
            session,
            SUBSTITUTION_SWEEP,
            measure,
            sources=digest([*map(prompt_hash, all_sources)], len(source_prompts)),
            component=component,
            layers=str([site.layer for site in unit.sites]),
            pairing=pairing,
            method=method,
            seed=seed,
        ).assign_coords(source=objects(prompt.id for prompt in source_session.prompts))
        members = _first_of_group([*session.prompts, *source_session.prompts], settings.groups)
        frame = frame.assign_coords(source_group=("source", members[len(session.prompts) :]))
        substituter = Substituter(session, source_session, unit, measure, frame, is_paired, is_control)
        cost = session.lengths() + is_paired.sum(1)
        return Task(Outline(frame, session.order(), cost, BYTES_PER_CELL * len(all_sources) + 20), substituter.compute)

    with working(model, settings, as_it_is, SUBSTITUTION_SWEEP.name) as work:
        if prompts is not None:
            run = traced_first(work, pool, edits, "pairs") if run is None else run
            chosen = _papers_choice(pool, wrong_and_settled(run, tail, floor), n_targets, n_sources, seed)
            _check(*chosen)
        return work.result(partial(build, chosen, None if run is None else run.attrs))


def _check(targets: list[Prompt], sources: list[Prompt], controls: list[Prompt]) -> None:
    require_some(targets, "target")
    require_some(sources, "source")
    require_options([*targets, *sources, *controls], "substitution_sweep")
    answers_of([*targets, *sources, *controls])
    n_sources = len(sources) + len(controls)
    require_memory(
        BYTES_PER_CELL * len(targets) * n_sources,
        f"The table of {len(targets):,} targets and {n_sources:,} sources",
        "Use fewer. With one source for each target, patch_sweep(over=None, positions=-1) and replay keep no table.",
    )


def _first_of_group(prompts: Sequence[Prompt], field: str | None) -> Array:
    """For each prompt, the id of the first one of its group."""
    _, first, group = np.unique(groups_of_prompts(prompts, field), return_index=True, return_inverse=True)
    return objects(prompts[row].id for row in first[group])


def _papers_choice(
    prompts: Sequence[Prompt], ids: tuple[list[str], list[str]], n_targets: int | None, n_sources: int, seed: int
) -> list[list[Prompt]]:
    """Wrong prompts as targets, stable-correct ones as sources, and wrong ones as controls."""
    check_count("n_targets", n_targets, optional=True)
    check_count("n_sources", n_sources)
    by_id = {prompt.id: prompt for prompt in prompts}
    wrong_ids, settled_ids = ids
    wrong = [by_id[id] for id in wrong_ids if id in by_id]
    settled = [by_id[id] for id in settled_ids if id in by_id]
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

"""`edge_sweep`: what each edge does to the metric, over a dataset."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import xarray as xr

from ...analysis.causal.edge_sweep import EDGE_SUMS, EDGE_SWEEP, edge_means
from ...edits.positions import Align
from ...edits.sources import Sources, described, source_of
from ...errors import TrajectoryError, check_count, check_seed
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...readout.sheets import share_of
from ...results.schema import Array, Variables, fill, objects, with_variables
from ...results.storage.folder import RunFolder
from ...stats.independence import count
from ...work.settings import FOR_POOLING, Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..baselines import refuse_other_work
from ..integrating import n_steps
from ..running import loaded, run_task
from .scoring import TOKENS_AT_ONCE, summed_shifts
from .study import Study

# Shifts are summed in a few bundles of prompts, which are what is resumed and what workers share.
MOST_BUNDLES = 32
MOST_SUMS = 1 << 23


@takes_options(FOR_POOLING)
def edge_sweep(
    model: ModelOrName,
    prompts: Prompts,
    *,
    sources: Sources | Literal["zeros", "mean", "paired"],
    method: Literal["integrated", "gradient", "exact"] = "integrated",
    metric: MetricName | MetricFunction = "margin",
    edges: Iterable[str] | None = None,
    steps: int = 5,
    align: Align | None = None,
    reference: Prompts | None = None,
    audit: int = 20,
    seed: int = 0,
    **options: object,
) -> xr.Dataset:
    """Score every edge: how far the metric moves if that edge alone carries the source's activation.

    An edge joins a sender (``input``, a head such as ``a5.h5``, or an MLP such as ``m3``) to a later receiver (a head's
    query, key or value, an MLP, or ``logits``), as in ``a5.h5->a8.h6<v>``. Over `edge`: `mean_shift` with its interval
    over prompts, and `rank` by its size. An edge that helps the answer has a negative shift.

    Args:
        model: A decoder; see `trace`.
        prompts: Those whose behaviour is to be explained, such as the clean ones.
        sources: What a patched edge carries, such as the corrupt prompts. See `patch_sweep`.
        method: ``"integrated"`` gradients, the plain ``"gradient"``, or an ``"exact"`` patch of each edge.
        metric: See `patch_sweep`.
        edges: The names of those that are scored; by default all.
        steps: See `patch_sweep`.
        align: See `Ablate`.
        reference: See `patch_sweep`.
        audit: So many edges are also patched exactly, in every prompt: the largest estimates, and a sample of the rest.
            They get a `mean_exact_shift`, and `audit_correlation` and `audit_error` say how well the two agree.
        seed: For that sample.
        **options: See `trace`.

    Example:
        >>> scores = tlt.edge_sweep(model, prompts[:4], sources=prompts[4:8], align="end")
        >>> largest = tlt.summary(scores).head(10)
    """
    integrated = n_steps(method, steps, metric)
    check_count("audit", audit, 0)
    check_seed(seed)
    prompts = as_prompts(prompts)
    measure = Metric.of(metric, prompts)
    source = source_of(sources, reference, prompts)
    settings = Settings.of(options, prompts, FOR_POOLING)
    names = None if edges is None else [edges] if isinstance(edges, str) else list(map(str, np.asarray(list(edges))))
    if names == []:
        raise TrajectoryError("edges= is empty, so there is nothing to score.")
    recorded = {"method": method, "steps": integrated, "edges": digest(names and sorted(set(names)))}
    if not settings.workers:
        model = loaded(model, settings)
        settings = replace(settings, load=None)

    studies: dict[Model, Study] = {}  # the audit goes on with what the scoring has learned

    def opened(model: Model) -> tuple[Study, Array]:
        if model not in studies:
            studies[model] = Study(model, prompts, source, align, measure, settings)
        study = studies[model]
        return study, np.arange(len(study.graph.names)) if names is None else study.graph.numbers(names)

    def build_sums(model: Model) -> Task:
        study, numbers = opened(model)
        frame = study.frame(EDGE_SUMS, prompts=described(prompts), **recorded)
        return _summing(study, frame, numbers, None if method == "exact" else integrated)

    means = _means(model, settings, build_sums)

    def build(model: Model) -> Task:
        study, numbers = opened(model)
        n_audited = 0 if method == "exact" else audit
        frame = study.frame(EDGE_SWEEP, n_prompts=len(study.session.prompts), audit=n_audited, seed=seed, **recorded)
        if len(numbers) == len(means["mean_shift"][1]):  # else the folder holds other work, and is about to be refused
            frame = with_variables(frame.assign_coords(edge=study.graph.names[numbers]), means)
            numbers = numbers[_audited(means["mean_shift"][1], n_audited, seed)]
        return _auditing(study, frame, numbers)

    result = run_task(model, settings, build)
    if settings.out is not None:
        shutil.rmtree(_sums_folder(settings.out), ignore_errors=True)
    return result


def _sums_folder(out: str | Path) -> Path:
    return RunFolder(out).path / ".edge-sums"


def _means(model: ModelOrName, settings: Settings, build_sums: Callable[[Model], Task]) -> Variables:
    """Each edge's mean shift. Once a folder has gone on to the audit, it holds those."""
    if settings.out is None:
        return edge_means(run_task(model, settings, build_sums)["sums"].values.sum(0))
    folder = RunFolder(settings.out)
    refuse_other_work(folder, EDGE_SWEEP.name, settings.overwrite)
    if folder.is_started() and not settings.overwrite:
        return {str(name): (("edge",), own.values) for name, own in folder.frame().items() if own.dims == ("edge",)}
    summed = run_task(model, replace(settings, out=_sums_folder(settings.out)), build_sums)
    return edge_means(summed["sums"].values.sum(0))


def _summing(study: Study, frame: xr.Dataset, edges: Array, steps: int | None) -> Task:
    """A task whose rows are bundles of whole groups of prompts, each under the name of its first."""
    lengths = study.session.lengths()
    n_groups = count(study.groups)
    n_bundles = min(n_groups, int(np.clip(MOST_SUMS // (4 * len(edges)), 4, MOST_BUNDLES)))
    bundles = [np.flatnonzero(np.isin(study.groups, own)) for own in np.array_split(np.arange(n_groups), n_bundles)]

    def compute(numbers: Array, tick: Tick) -> Variables:
        chosen = [bundles[number] for number in numbers]
        sums = summed_shifts(study, chosen, edges, steps, share_of(tick, len(chosen), sum(map(len, chosen))))
        return {"sums": (("prompt", "power", "edge"), sums)}

    n_passes = len(lengths) * (2 + (len(edges) if steps is None else 2 * max(1, steps) * study.n_routes(steps)))
    note = f"{len(edges):,} edges of {len(lengths):,} prompt(s): at most the work of {n_passes:,} forward passes"
    cost = np.array([lengths[rows].sum() for rows in bundles])
    firsts = frame.isel(prompt=[rows[0] for rows in bundles])
    return Task(Outline(firsts, np.arange(n_bundles), cost, 80 * len(edges), note, "bundles of prompts"), compute)


def _audited(means: Array, n: int, seed: int) -> Array:
    by_size = np.argsort(-np.abs(means), kind="stable")
    n_largest = n - n // 3
    return np.r_[by_size[:n_largest], np.random.default_rng(seed).permutation(by_size[n_largest:])[: n // 3]]


def _auditing(study: Study, frame: xr.Dataset, edges: Array) -> Task:
    session = study.session

    def compute(rows: Array, tick: Tick) -> Variables:
        variables: Variables = {}
        for places in session.rounds(rows, TOKENS_AT_ONCE):
            if len(edges):
                pairs = study.pairs(rows[places])
                full = pairs.full
                exact = pairs.exact_shifts(edges)
                fill(variables, len(rows), places, {"exact_shift": (("prompt", "audited"), exact)})
            else:
                full = study.full(rows[places])
            fill(variables, len(rows), places, {"final_metric": (("prompt",), full)})
            tick(len(places))
        return variables

    frame = frame.assign_coords(audited=objects(study.graph.names[edges])) if len(edges) else frame
    return Task(Outline(frame, session.order(), session.lengths() * (1 + len(edges)), 8 * len(edges) + 20), compute)

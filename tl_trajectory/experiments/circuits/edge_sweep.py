"""`edge_sweep`: what each edge does to the metric, over a dataset."""

from collections.abc import Iterable
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from ...analysis.causal.edge_sweep import EDGE_SWEEP, edge_means
from ...edits.positions import Align
from ...edits.sources import Sources, source_of
from ...errors import TrajectoryError, check_count, check_seed
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...results.schema import Array, Variables, with_variables
from ...work.options import PoolingOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..integrating import n_steps
from ..running import working
from .study import Study
from .summing import summing_task


@takes_options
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
    **options: Unpack[PoolingOptions],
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
    settings = Settings.of(options, prompts)
    names = None if edges is None else [edges] if isinstance(edges, str) else list(map(str, np.asarray(list(edges))))
    if names == []:
        raise TrajectoryError("edges= is empty, so there is nothing to score.")
    recorded = {"method": method, "steps": integrated, "edges": digest(names and sorted(set(names)))}
    n_audited = 0 if method == "exact" else audit

    def prepare(model: Model) -> tuple[Study, xr.Dataset, Array]:
        study = Study(model, prompts, source, align, measure, settings)
        frame = study.frame(EDGE_SWEEP, n_prompts=len(study.session.prompts), audit=n_audited, seed=seed, **recorded)
        return study, frame, np.arange(study.graph.n_edges) if names is None else study.graph.numbers(names)

    with working(model, settings, prepare, EDGE_SWEEP.name) as work:
        scores = work.phase("scores", lambda own: summing_task(*own, None if method == "exact" else integrated))
        means = edge_means(scores["sums"].values.sum(0))
        return work.result(lambda own: _auditing(*own, means))


def _audited(means: Array, n: int, seed: int) -> Array:
    by_size = np.argsort(-np.abs(means), kind="stable")
    n_largest = n - n // 3
    return np.r_[by_size[:n_largest], np.random.default_rng(seed).permutation(by_size[n_largest:])[: n // 3]]


def _auditing(study: Study, frame: xr.Dataset, scored: Array, means: Variables) -> Task:
    session = study.session
    edges = scored[_audited(means["mean_shift"][1], frame.attrs["audit"], frame.attrs["seed"])]

    def compute(rows: Array, tick: Tick) -> Variables:
        variables: Variables = {}
        if len(edges):
            variables["exact_shift"] = (("prompt", "audited"), study.pairs(rows).exact_shifts(edges))
        tick(len(rows))
        return variables | {"final_metric": (("prompt",), study.full(rows))}

    frame = with_variables(frame.assign_coords(edge=study.graph.names(scored)), means)
    frame = frame.assign_coords(audited=study.graph.names(edges)) if len(edges) else frame
    outline = Outline(frame, session.order(), session.lengths() * (1 + len(edges)), 8 * len(edges) + 20)
    return Task(outline, session.in_rounds(compute, study.held, len(edges)))

"""Whether groups of prompts have different trajectories, under updates and under each baseline."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, check_count, check_seed, listing, warn
from ...results.doubts import keeps_doubts
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.schema import Array, Variables, objects, with_variables
from ...stats.groups import By, Groups
from ...stats.independence import Link, count, groups_across, identity_field, split_by, with_group_count
from ...stats.intervals import ratio, with_bounds
from ..limits import memory_limit, require_memory
from ..reporting.finding import Account, Count
from .aggregate import baseline_names
from .halves import Splits, contrasts, cosines, holm
from .separation import Scan, accuracy_interval, gap_interval, separation
from .states import Sums, from_layer_zero, squares, updates, with_states

PERMUTATIONS = 5000
FEWEST = 4  # independent prompts of a group, for two halves of two blocks
# The ends of the names of all that says something of other prompts than these.
INFERRED = ("_low", "_high", "p_value", "smallest_p", "corrected_gap", "accuracy")


@keeps_doubts
def similarity(
    run: xr.Dataset,
    other: xr.Dataset | None = None,
    *,
    by: By = None,
    groups: Link = None,
    center: bool = True,
    samples: int = 8,
    permutations: int = PERMUTATIONS,
    seed: int = 0,
) -> xr.Dataset:
    """The first paper's Table 2: how alike samples of one group are, and samples of different groups.

    Over `metric` (``update``, ``end_to_end`` and the scalar baselines): `within`, `between` and `gap`
    from disjoint halves, with jackknife intervals; the permutation `p_value`; and the group × group
    `matrix`. Those describe samples of this size, and small ones give too small a gap. `corrected_gap` is that of
    the true centroids. To compare metrics, whose scales differ, use `accuracy`: how often a prompt is nearest
    its own group's centroid, which is made without it.

    Over `layer`, for updates: `layer_gap`, `layer_corrected_gap` and `layer_p_value`, Holm-corrected. Over (metric,
    layer): `within_by_layer` and `between_by_layer`; a scalar baseline's are of its curve up to that layer.
    `smallest_p` is the least that the test could give. For tokens that tell groups apart, see `centroid_tokens`.

    Args:
        run: A run with states. KL is included if ``"vocabulary"`` was kept.
        other: A run of other prompts on the same model. The two are then the groups, to detect a shift in the data.
        by: The groups within one run; see `aggregate`.
        groups: The field whose prompts are not independent; see `probe`. They stay in one half and in one sample.
            Where they have several labels, the test permutes those among them.
        center: See `aggregate`.
        samples: Into how many equal, disjoint samples the test splits each group; at least 8.
        permutations: Of the samples' labels.
        seed: For the splits and the test.

    Example:
        >>> similar = tlt.similarity(run, by="subject")
        >>> gap = float(similar.gap.sel(metric="update"))
    """
    check_seed(seed)
    check_count("samples", samples, 8)
    check_count("permutations", permutations)
    runs = with_states([run] if other is None else [run, other], center)
    classes = _groups(runs, by, samples)
    unit = groups_across([split_by(part, classes.fields) for part in runs], groups)
    thin = classes.names[[count(unit[members]) < FEWEST for members in classes.members()]]
    splits = Splits.of(classes, np.arange(len(unit)) if len(thin) else unit, samples, permutations, seed)
    n_layers = runs[0].sizes["layer"]
    of_updates, layers, centroid = _of_updates(runs, center, classes, splits)
    end_to_end, _ = _measure(_reader(runs, center, whole_path=True), classes, splits)
    metrics = {"update": of_updates, "end_to_end": end_to_end}
    by_layer = [layers.contrasts, np.full(layers.contrasts.shape, np.nan)]
    for name, stored in baseline_names(runs[0], center).items():
        if stored in runs[-1]:  # layer 0 has no change, and adds nothing
            curves = np.nan_to_num(np.concatenate([part[stored].values for part in runs]))
            metrics[name], of_beginnings = _of_curves(curves, classes, splits)
            by_layer.append(of_beginnings)
    variables = _by_metric(metrics, classes, splits)
    if undefined := [name for name, gap in zip(metrics, variables["gap"][1], strict=True) if np.isnan(gap)]:
        warn(f"The similarity of {listing(undefined)} is undefined (NaN), since a group's mean is zero.")
    variables |= with_bounds("layer_gap", ("layer",), from_layer_zero(layers.contrasts[2]))
    corrected_gap = gap_interval(layers.gaps, classes, splits)
    variables |= with_bounds("layer_corrected_gap", ("layer",), from_layer_zero(corrected_gap))
    for i, name in enumerate(("within_by_layer", "between_by_layer")):
        estimate = np.stack([from_layer_zero(of_metric[i]) for of_metric in by_layer], 1)
        variables |= with_bounds(name, ("metric", "layer"), estimate)
    variables |= {
        "layer_p_value": (("layer",), np.r_[np.nan, holm(layers.p_values)]),
        "smallest_p": ((), np.array(splits.smallest_p)),
        "centroid": (("group", "layer", "axis"), centroid),
        "n_prompts": (("group",), classes.sizes),
        "n_tested": ((), np.array((splits.sample >= 0).sum() // splits.n_groups)),
    }
    if len(thin):
        warn(
            f"There are no intervals or tests, since fewer than {FEWEST} prompts are independent in: {listing(thin)}. "
            "Those of one text, parent or item count as one. groups='prompt' ignores the items."
        )
        variables |= {name: (dims, np.nan * own) for name, (dims, own) in variables.items() if name.endswith(INFERRED)}
    coords = {"metric": objects(metrics), "other_group": classes.names, "layer": np.arange(n_layers)}
    settings = {"center": int(center), "samples": samples, "permutations": permutations, "seed": seed}
    attrs = provenance("similarity", runs[0], basis=runs[0]["basis"].values[0], **settings)
    coords = classes.coords({*variables, *coords, "axis"}) | coords
    return with_group_count(with_variables(xr.Dataset(coords=coords, attrs=attrs), variables), unit)


def _groups(runs: list[xr.Dataset], by: By, samples: int) -> Groups:
    if (len(runs) == 2) == (by is not None):
        raise TrajectoryError("Give the groups either as by= or as a second run.")
    if by is None:
        for run in runs:
            Groups.to_pool(run, None)
        _require_disjoint(*runs)
        groups = Groups(np.repeat([0, 1], [run.sizes["prompt"] for run in runs]), objects(["first", "second"]), {})
    else:
        groups = Groups.to_pool(runs[0], by)
    if len(groups.names) < 2:
        raise TrajectoryError(f"Similarity needs two groups or more, but all prompts are {groups.names[0]!r}.")
    if len(small := groups.names[groups.sizes < samples]):
        raise TrajectoryError(f"Each group needs at least {samples} prompts, but these have fewer: {listing(small)}.")
    return groups


def _require_disjoint(run: xr.Dataset, other: xr.Dataset) -> None:
    field = identity_field(run, other)
    is_shared = other[field].isin(run[field]).values
    if is_shared.any():
        raise TrajectoryError(
            f"The runs share {is_shared.sum()} prompt(s), but similarity tests independent samples: "
            f"{listing(other['prompt'].values[is_shared], 3)}. For the same prompts under two conditions, use compare. "
            f"Otherwise trace one run without them, or select other.sel(prompt=~other.{field}.isin(run.{field}))."
        )


class _Likeness(NamedTuple):
    """Of some columns of vectors; see `Splits.half_matrices`, `cosines` and `separation`."""

    halves: Array
    samples: Array
    gaps: Array
    distances: Array


class _LayerLikeness(NamedTuple):
    contrasts: Array
    p_values: Array
    gaps: Array


def _reader(runs: list[xr.Dataset], center: bool, blocks: range | None = None, whole_path: bool = False) -> Scan:
    def read() -> Iterator[tuple[slice, Array]]:
        for run, first in zip(runs, (0, runs[0].sizes["prompt"]), strict=False):
            for rows, update in updates(run, center, blocks):
                vectors = update.sum(1, keepdims=True) if whole_path else update
                yield slice(first + rows.start, first + rows.stop), vectors

    return read


def _measure(read: Scan, groups: Groups, splits: Splits) -> tuple[_Likeness, Array]:
    """Two passes over the vectors. The second result is each group's centroid."""
    shape = next(read())[1].shape[1:]
    blocks = Sums(2 * splits.n_groups * splits.n_blocks, *shape)
    samples = Sums(splits.sample.max() + 1, *shape)
    energy = Sums(splits.n_groups, shape[0])
    for rows, vectors in read():
        blocks.add(splits.block[rows], vectors)
        samples.add(splits.sample[rows], vectors)
        energy.add(groups.index[rows], squares(vectors))
    total = blocks.total.reshape(splits.n_groups, -1, *shape).sum(1)
    halves = splits.half_matrices(blocks.total)
    gaps, distances = separation(read, groups, splits, blocks, energy.total)
    measured = _Likeness(halves, cosines(samples.total, samples.total), gaps, distances)
    return measured, total / groups.sizes[:, None, None]


def _slabs(runs: list[xr.Dataset], splits: Splits) -> list[range]:
    """The blocks whose updates are measured together, so that the sums fit in memory."""
    _, n_layers, n_axes = runs[0]["state"].shape
    n_groups = splits.n_groups
    n_cells = n_groups * splits.n_samples
    per_layer = 8 * (n_axes * (n_cells + 32 * n_groups) + 4 * n_cells**2 + 30 * n_groups**2)
    fixed = 8 * (n_groups * n_layers * n_axes + 9 * n_cells**2 + 8 * len(splits.block) * n_groups)
    require_memory(fixed + per_layer, f"The similarity of {n_groups:,} groups", "Use fewer, or coarser, groups.")
    step = max(1, int((memory_limit() - fixed) / 4 / per_layer))
    return [range(first, min(first + step, n_layers)) for first in range(1, n_layers, step)]


def _of_updates(
    runs: list[xr.Dataset], center: bool, groups: Groups, splits: Splits
) -> tuple[_Likeness, _LayerLikeness, Array]:
    """The mean over the layers, each layer's own values, and the centroids."""
    slabs = _slabs(runs, splits)
    _, n_layers, n_axes = runs[0]["state"].shape
    centroid = np.full((splits.n_groups, n_layers, n_axes + 1), np.nan)
    halves = n_halves = samples = n_samples = distances = np.zeros(1)
    by_slab = []
    for blocks in slabs:
        slab, centroid[:, blocks] = _measure(_reader(runs, center, blocks), groups, splits)
        by_slab.append(_LayerLikeness(contrasts(slab.halves), splits.p_values(slab.samples), slab.gaps))
        halves = halves + np.nansum(slab.halves, 1, keepdims=True)
        n_halves = n_halves + (~np.isnan(slab.halves)).sum(1, keepdims=True)
        samples = samples + np.nansum(slab.samples, 0, keepdims=True)
        n_samples = n_samples + (~np.isnan(slab.samples)).sum(0, keepdims=True)
        distances = distances + slab.distances
    layers = _LayerLikeness(*(np.concatenate(parts, -1) for parts in zip(*by_slab, strict=True)))
    defined = layers.gaps[:, ~np.isnan(layers.gaps[0])]
    gaps = ratio(defined.sum(1, keepdims=True), np.array(defined.shape[1]))
    return _Likeness(ratio(halves, n_halves), ratio(samples, n_samples), gaps, distances), layers, centroid


def _of_curves(curves: Array, groups: Groups, splits: Splits) -> tuple[_Likeness, Array]:
    """A curve over (prompt, layer) is one vector. Also gives the contrasts of its beginnings, from layer 1."""

    def reader(vectors: Array) -> Scan:
        starts = range(0, len(vectors), 256)
        return lambda: ((slice(start, start + 256), vectors[start : start + 256]) for start in starts)

    measured, _ = _measure(reader(curves[:, None]), groups, splits)
    # For distances each layer is a column, and so has the same weight, as it has for the updates.
    energy = Sums(splits.n_groups, curves.shape[1])
    blocks = Sums(2 * splits.n_groups * splits.n_blocks, curves.shape[1], 1)
    energy.add(groups.index, curves**2)
    blocks.add(splits.block, curves[..., None])
    _, distances = separation(reader(curves[..., None]), groups, splits, blocks, energy.total)
    beginnings = [blocks.total[:, None, : layer + 1, 0] for layer in range(1, curves.shape[1])]
    by_layer = np.concatenate([contrasts(splits.half_matrices(sums)) for sums in beginnings], -1)
    return measured._replace(distances=distances), by_layer


def _by_metric(metrics: dict[str, _Likeness], groups: Groups, splits: Splits) -> Variables:
    halves = np.concatenate([metric.halves for metric in metrics.values()], 1)
    gaps = np.concatenate([metric.gaps for metric in metrics.values()], 1)
    accuracy = np.stack([accuracy_interval(metric.distances, groups, splits.unit) for metric in metrics.values()], 1)
    estimates = dict(zip(("within", "between", "gap"), contrasts(halves), strict=True))
    estimates |= {"corrected_gap": gap_interval(gaps, groups, splits), "accuracy": accuracy}
    variables: Variables = {}
    for name, estimate in estimates.items():
        variables |= with_bounds(name, ("metric",), estimate)
    return variables | {
        "p_value": (("metric",), np.concatenate([splits.p_values(metric.samples) for metric in metrics.values()])),
        "matrix": (("metric", "group", "other_group"), halves[0]),
    }


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    if "update" in result.indexes.get("metric", ()):
        n = int(result["n_prompts"].sum())
        text = (
            "the cosine of mean updates within groups, minus that between them, is {corrected_gap}. "
            "{accuracy:.0%} of the prompts are nearest their own group's mean."
        )
        yield from account.told(text, result.sel(metric="update"), Count(n, result.attrs.get("n_groups", n)), "update")


SIMILARITY = Kind(
    "similarity",
    method="The mean trajectories of two samples of prompts are compared by their cosine.",
    tell=_tell,
    rows=("metric",),
    details=(("layer",), ("metric", "layer"), ("metric", "group", "other_group")),
)

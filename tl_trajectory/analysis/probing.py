"""How early a label can be read from the updates, and from the scalar baselines."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from sklearn.metrics import precision_recall_fscore_support
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from ..errors import TrajectoryError, check_count, listing, warn
from ..results.kind import Kind
from ..results.provenance import provenance
from ..results.schema import Array, Layers, Variables, as_integers, objects
from .design import Design, require_room
from .geometry import baseline_names
from .groups import Groups
from .limits import memory_limit
from .shares import auc_interval, auc_parts, placements
from .states import updates, with_states
from .statistics import Spread, with_bounds

STRENGTH = 10.0
METRICS = ("auc", "f1", "precision", "recall")
Label = str | xr.DataArray
Split = tuple[Array, ...]


class Updates(Sequence[Array]):
    """The first updates of some runs' prompts, each over (prompt, axis). They are read anew unless they are small."""

    def __init__(self, runs: list[xr.Dataset], center: bool, depth: int) -> None:
        self.runs = runs
        self.center = center
        self.depth = depth
        size = 4 * depth * runs[0].sizes["axis"] * sum(run.sizes["prompt"] for run in runs)
        self.held = self._read(range(1, depth + 1)) if size < memory_limit() / 8 else None

    def _read(self, blocks: range) -> Array:
        chunks = (update for run in self.runs for _, update in updates(run, self.center, blocks))
        return np.concatenate([update.astype(np.float32) for update in chunks])

    def __len__(self) -> int:
        return self.depth

    def __getitem__(self, index: Any) -> Any:
        return self._read(range(index + 1, index + 2))[:, 0] if self.held is None else self.held[:, index]


def _classes(run: xr.Dataset, label: Label) -> Groups:
    classes = Groups.of(run, label)
    if len(classes.names) < 2:
        raise TrajectoryError(f"A probe needs two classes or more, but every prompt is {classes.names[0]!r}.")
    return classes


def _depths(k: Layers | None, n_updates: int) -> list[int]:
    depths = sorted(
        {n_updates, *(2**i for i in range(n_updates.bit_length()))} if k is None else set(as_integers("k", k))
    )
    if not depths or depths[0] < 1 or depths[-1] > n_updates:
        raise TrajectoryError(f"k={k} is out of range: this model has from 1 to {n_updates} updates.")
    return depths


def probe(
    run: xr.Dataset,
    label: Label,
    *,
    k: Layers | None = None,
    test: xr.Dataset | None = None,
    folds: int = 5,
    groups: Label | None = None,
    seeds: Iterable[int] = (500, 1000, 1500),
    center: bool = True,
    strength: float = STRENGTH,
    positive: Any = None,
) -> xr.Dataset:
    """Logistic regression on the first k updates and their sum, against baseline features, for each k.

    Gives `auc`, `f1`, `precision` and `recall` on held-out prompts over (features, k), each with its
    standard deviation over seeds (`auc_std` …). The features ``shuffled`` are the updates with
    shuffled training labels. Nothing is fitted on test prompts.

    The seeds all see the same prompts, so their spread is no uncertainty: `auc` has an interval over prompts.
    The fair baseline is the same probe on the plain state after block k. Over k it gives `state_auc`, and
    `gain_over_state`, the updates' AUC minus that, with a paired interval.

    Args:
        run: A run with states. KL is included if ``"vocabulary"`` was kept.
        label: The field to predict.
        k: The numbers of updates to try; by default powers of two, and all.
        test: Held-out prompts; without them, cross-validation. With them, seeds move only ``shuffled``.
        folds: For cross-validation.
        groups: A field whose prompts must stay in one fold, such as the translations of one text.
        seeds: Each gives other folds and another shuffle.
        center: See `aggregate`.
        strength: scikit-learn's `C`; larger is less regularised.
        positive: The class that the scores are about, against all others. By default it is the later of two in
            sorted order, and more are averaged evenly.

    Example:
        >>> sweep = tlt.probe(run, "subject", k=[1, 3], seeds=[0])
        >>> sweep.auc.dims
        ('features', 'k')
    """
    runs = with_states([run] if test is None else [run, test], center)
    seeds = list(seeds)
    classes = _classes(runs[0], label)
    depths = _depths(k, runs[0].sizes["layer"] - 1)
    check_count("the number of seeds", len(seeds))
    labels = classes.index
    if test is not None:
        labels = np.r_[labels, _test_labels(runs, label, classes, groups)]
    if positive is not None and positive not in list(classes.names):
        raise TrajectoryError(f"positive={positive!r} is none of the classes, {listing(map(repr, classes.names))}.")
    scored = list(range(len(classes.names))) if positive is None else [list(classes.names).index(positive)]
    scored = [1] if scored == [0, 1] else scored
    n_trained = len(classes.index) if test is not None else len(labels) - len(labels) // max(folds, 1)
    require_room(n_trained, depths[-1], runs[0].sizes["axis"] + 1)
    features: dict[str, Sequence[Array]] = {"update": Updates(runs, center, depths[-1])}
    for name, stored in baseline_names(runs[0], center).items():
        if name != "kl_to_last" and stored in runs[-1]:  # the last layer is not known early
            features[name] = list(np.concatenate([part[stored].values for part in runs]).T[1:, :, None])
    names = [*features, "shuffled", "state"]
    units = _units(runs[-1], groups).index
    scores = _Scores(labels, scored, len(seeds), len(names), len(depths))
    for number, seed in enumerate(seeds):
        if test is None:
            splits = list(_folds(runs[0], classes, groups, folds, seed))
        else:
            splits = [tuple(np.split(np.arange(len(labels)), [len(classes.index)]))]
        rng = np.random.default_rng(seed)
        shuffles = [rng.permutation(labels[train]) for train, _ in splits]
        for column, depth in enumerate(depths):
            layers = {name: (values, depth) for name, values in features.items()}
            layers["state"] = ([_states(runs, center, depth)], 1)
            for (train, held_out), shuffled in zip(splits, shuffles, strict=True):
                for name, (values, n_layers) in layers.items():
                    taught = {name: labels[train]} | ({"shuffled": shuffled} if name == "update" else {})
                    fitted = Design(values, n_layers, train).fit(list(taught.values()), strength)
                    for tag, linear in zip(taught, fitted, strict=True):
                        predicted = linear.probabilities(values[layer][held_out] for layer in range(n_layers))
                        scores.add((number, names.index(tag), column), held_out, predicted, 1 / len(splits))
    settings = {"label": next(iter(classes.fields)), "classes": listing(classes.names, 100), "seeds": str(seeds)}
    settings |= {} if positive is None else {"positive": str(positive)}
    attrs = provenance("probe_sweep", runs[0], center=int(center), strength=strength, folds=len(splits), **settings)
    variables = scores.variables(units, is_cross_validated=test is None)
    return xr.Dataset(variables, {"features": objects(names[:-1]), "k": depths}, attrs)


def _states(runs: list[xr.Dataset], center: bool, layer: int) -> Array:
    """The compact logits after one block, with the same last axis as the updates."""
    state = np.concatenate([run["state"].isel(layer=layer).values for run in runs])
    mean = np.concatenate([run["mean_logit"].values[:, layer] for run in runs])
    return np.c_[state, (0 if center else runs[0].attrs["vocabulary_size"] ** 0.5) * mean].astype(np.float32)


class _Scores:
    """The held-out scores over (seed, features, k), of which the last features are the plain state."""

    def __init__(self, labels: Array, scored: list[int], *shape: int) -> None:
        self.labels = labels
        self.scored = scored
        self.metrics = np.zeros((*shape, len(METRICS)))
        self.placed = np.zeros((*shape[1:], len(scored), len(labels)))

    def add(self, cell: tuple[int, int, int], rows: Array, probabilities: Array, weight: float) -> None:
        truth = self.labels[rows]
        placed = np.stack([placements(probabilities[:, label], truth == label) for label in self.scored])
        auc = np.mean([own[truth == label].mean() for own, label in zip(placed, self.scored, strict=True)])
        precision, recall, f1, _ = precision_recall_fscore_support(
            truth, probabilities.argmax(1), labels=self.scored, average="macro", zero_division=0
        )
        self.metrics[cell] += weight * np.array([auc, f1, precision, recall])
        self.placed[cell[1:]][:, rows] += placed / len(self.metrics)

    def variables(self, units: Array, is_cross_validated: bool) -> Variables:
        """`units` numbers the independent sets among the tested prompts, which are the last ones."""
        mean = self.metrics.mean(0)
        spread = self.metrics.std(0, ddof=1) if len(self.metrics) > 1 else np.full(mean.shape, np.nan)
        dims = ("features", "k")
        variables: Variables = {name: (dims, mean[:-1, :, i]) for i, name in enumerate(METRICS)}
        variables |= {f"{name}_std": (dims, spread[:-1, :, i]) for i, name in enumerate(METRICS)}
        truth = self.labels[-len(units) :]
        parts = np.zeros((units.max() + 1, *mean.shape[:2]))
        for (features, k, i), label in ((cell, self.scored[cell[2]]) for cell in np.ndindex(self.placed.shape[:3])):
            own = auc_parts(self.placed[features, k, i, -len(units) :], truth == label, units)
            parts[:, features, k] += own / len(self.scored)
        rarest = min(len(np.unique(units[truth == label])) for label in np.unique(truth))
        if is_cross_validated:  # each prompt also trains the other folds' probes, which can double the variance
            parts *= 2**0.5
        auc = auc_interval(mean[..., 0], parts, rarest)
        gain = Spread.of(parts[:, 0] - parts[:, -1]).around(auc[0, 0] - auc[0, -1]).clip(-1, 1)
        variables |= with_bounds("auc", dims, auc[:, :-1]) | with_bounds("state_auc", ("k",), auc[:, -1])
        return variables | with_bounds("gain_over_state", ("k",), gain)


def _units(run: xr.Dataset, groups: Label | None) -> Groups:
    """A duplicate must not test its twin, nor a row the others of its parent."""
    return Groups.of(run, groups if groups is not None else "parent" if "rows" in run.attrs else "prompt_hash")


def _test_labels(runs: list[xr.Dataset], label: Label, classes: Groups, groups: Label | None) -> Array:
    if groups is not None:
        raise TrajectoryError("groups= shapes the folds of cross-validation. With test=, split the groups yourself.")
    tested = Groups.of(runs[1], label)
    if list(tested.names) != list(classes.names):
        raise TrajectoryError(
            f"The test run has the classes {listing(tested.names)}, the other {listing(classes.names)}."
        )
    identity = "parent" if all("rows" in run.attrs for run in runs) else "prompt_hash"
    if shared := set(runs[0][identity].values).intersection(runs[1][identity].values):
        raise TrajectoryError(
            f"{len(shared)} test prompt(s) are also training prompts. Remove them from one of the runs."
        )
    return tested.index


def _folds(run: xr.Dataset, classes: Groups, groups: Label | None, folds: int, seed: int) -> Iterator[Split]:
    check_count("folds", folds, 2)
    if len(small := classes.names[classes.sizes < folds]):
        raise TrajectoryError(
            f"Each class needs at least {folds} prompts for {folds} folds: {listing(small)} has fewer."
        )
    together = _units(run, groups)
    if len(together.names) < folds:
        raise TrajectoryError(f"There are {len(together.names)} groups, which is too few for {folds} folds.")
    if len(together.names) == len(classes.index):
        splits = StratifiedKFold(folds, shuffle=True, random_state=seed).split(classes.index, classes.index)
    else:
        splits = StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(
            classes.index, classes.index, together.index
        )
    for split in splits:
        if any(len(set(classes.index[part])) < len(classes.names) for part in split):
            raise TrajectoryError("A fold lacks one of the classes. Use fewer folds, or finer groups.")
        yield split


def fit_probe(run: xr.Dataset, label: Label, k: int, *, center: bool = True, strength: float = STRENGTH) -> xr.Dataset:
    """The probe on the first `k` updates, fitted on all prompts. `save` stores it, and `apply_probe` uses it.

    Example:
        >>> fitted = tlt.fit_probe(run, "subject", k=2)
    """
    (run,) = with_states([run], center)
    classes = _classes(run, label)
    (depth,) = _depths([k], run.sizes["layer"] - 1)
    if run.attrs["edits"] != "[]" or run.attrs["user_hooks"]:
        warn("This run was edited. Pass the same edits to apply_probe.")
    require_room(len(classes.index), depth, run.sizes["axis"] + 1)
    design = Design(Updates([run], center, depth), depth, np.arange(len(classes.index)))
    (linear,) = design.fit([classes.index], strength)
    settings = {"label": next(iter(classes.fields)), "k": depth, "center": int(center), "strength": strength}
    return xr.Dataset(
        {"weight": (("class", "layer", "axis"), linear.weight), "intercept": ("class", linear.intercept)},
        {"class": classes.names, "layer": np.arange(1, depth + 1)},
        provenance("probe", run, basis=run["basis"].values[0], **settings),
    )


def _weight_sizes(probe: xr.Dataset) -> xr.Dataset:
    """The length of each class's weights on each update."""
    return probe.assign(weight_size=np.sqrt((probe["weight"] ** 2).sum("axis")))


PROBE = Kind("probe", rows=("class", "layer"), details=(("class",),), statistics=_weight_sizes)
PROBE_SWEEP = Kind("probe_sweep", rows=("features", "k"), details=(("k",),), figures=("probe",))
PROBE_SCORES = Kind(
    "probe_scores",
    rows=("prompt", "class"),
    details=(("prompt",),),
    variables=("class", "probability", "predicted"),
    evidence=("probability",),
)

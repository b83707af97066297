"""How early a label can be read from the updates, and from the scalar baselines."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, check_count, check_seed, listing
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.record import ITEM
from ...results.schema import Array, Layers, as_integers, objects
from ...results.setups import require_one_setup
from ...stats.groups import Groups
from ...stats.independence import group_numbers, shuffled, split_by, with_group_count
from ..geometry.aggregate import baseline_names
from ..geometry.states import updates, with_states
from ..limits import memory_limit
from ..reporting.finding import Account, Count
from .design import Design, require_room
from .held_out import HeldOutScores, Label, Split, folds_of, held_out_labels

STRENGTH = 10.0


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
    classes = Groups.to_pool(run, label)
    if len(classes.names) < 2:
        raise TrajectoryError(f"A probe needs two classes or more, but every prompt is {classes.names[0]!r}.")
    return classes


def _depths(k: Layers | None, n_updates: int) -> list[int]:
    powers = [2**exponent for exponent in range(n_updates.bit_length())]
    depths = sorted({n_updates, *powers} if k is None else set(as_integers("k", k)))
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
    positive: str | float | None = None,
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
        groups: A field whose prompts must stay in one fold, such as the translations of one text. By default it is
            the run's own, or ``item``, unless that is the label. Duplicates, and rows of one parent, stay together too.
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
    for seed in seeds:
        check_seed(seed)
    classes = _classes(runs[0], label)
    runs = [split_by(own, classes.fields) for own in runs]
    depths = _depths(k, runs[0].sizes["layer"] - 1)
    check_count("the number of seeds", len(seeds))
    labels = classes.index
    if test is not None:
        labels = np.r_[labels, held_out_labels(runs, label, classes, groups)]
    scored = _scored_classes(classes, positive)
    n_trained = len(classes.index) if test is not None else len(labels) - len(labels) // max(folds, 1)
    require_room(n_trained, depths[-1], runs[0].sizes["axis"] + 1)
    features = _features(runs, center, depths[-1])
    names = [*features, "shuffled", "state"]
    field = _field_name(runs[0], groups)
    trained = group_numbers(runs[0], groups)
    tested = group_numbers(runs[-1], groups)
    scores = HeldOutScores(labels, scored, len(seeds), len(names), len(depths))
    for number, seed in enumerate(seeds):
        if test is None:
            splits = list(folds_of(classes, trained, field, folds, seed))
        else:
            splits = [tuple(np.split(np.arange(len(labels)), [len(classes.index)]))]
        rng = np.random.default_rng(seed)
        shuffles = [shuffled(labels[train], trained[train], rng) for train, _ in splits]
        for column, depth in enumerate(depths):
            inputs = {name: (layers, depth) for name, layers in features.items()}
            inputs["state"] = ([_states(runs, center, depth)], 1)
            for split, shuffle in zip(splits, shuffles, strict=True):
                for name, predicted in _predictions(inputs, split, labels, shuffle, strength):
                    scores.add((number, names.index(name), column), split[1], predicted, 1 / len(splits))
    settings = {"label": next(iter(classes.fields)), "classes": listing(classes.names, 100), "seeds": str(seeds)}
    if field is not None:
        settings["groups"] = field
    if positive is not None:
        settings["positive"] = str(positive)
    attrs = provenance("probe_sweep", runs[0], center=int(center), strength=strength, folds=len(splits), **settings)
    attrs["n_tested"] = len(tested)
    variables = scores.variables(tested, is_cross_validated=test is None)
    return with_group_count(xr.Dataset(variables, {"features": objects(names[:-1]), "k": depths}, attrs), tested)


def _field_name(run: xr.Dataset, groups: Label | None) -> str | None:
    if isinstance(groups, xr.DataArray):
        return str(groups.name or "label")
    if groups == ITEM and ITEM not in run:
        raise TrajectoryError("This run has no field 'item', which groups= names. Name another, or leave it out.")
    return groups or run.attrs.get("groups", ITEM if ITEM in run else None)


def _scored_classes(classes: Groups, positive: object) -> list[int]:
    names = list(classes.names)
    if positive is None:
        return [1] if len(names) == 2 else list(range(len(names)))
    if positive not in names:
        raise TrajectoryError(f"positive={positive!r} is none of the classes, {listing(map(repr, names))}.")
    return [names.index(positive)]


def _features(runs: list[xr.Dataset], center: bool, depth: int) -> dict[str, Sequence[Array]]:
    """The updates and each scalar baseline, layer by layer, over (prompt, axis)."""
    features: dict[str, Sequence[Array]] = {"update": Updates(runs, center, depth)}
    for name, stored in baseline_names(runs[0], center).items():
        if name != "kl_to_last" and stored in runs[-1]:  # the last layer is not known early
            curves = np.concatenate([run[stored].values for run in runs])
            features[name] = list(curves.T[1:, :, None])
    return features


def _predictions(
    inputs: dict[str, tuple[Sequence[Array], int]], split: Split, labels: Array, shuffle: Array, strength: float
) -> Iterator[tuple[str, Array]]:
    """One fold's held-out probabilities from each input's first layers, and from the updates with shuffled labels."""
    train, held_out = split
    for features, (layers, depth) in inputs.items():
        taught = {features: labels[train]}
        if features == "update":
            taught["shuffled"] = shuffle
        probes = Design(layers, depth, train).fit(list(taught.values()), strength)
        for name, linear in zip(taught, probes, strict=True):
            yield name, linear.probabilities(layers[layer][held_out] for layer in range(depth))


def _states(runs: list[xr.Dataset], center: bool, layer: int) -> Array:
    """The compact logits after one block, with the same last axis as the updates."""
    state = np.concatenate([run["state"].isel(layer=layer).values for run in runs])
    mean = np.concatenate([run["mean_logit"].values[:, layer] for run in runs])
    return np.c_[state, (0 if center else runs[0].attrs["vocabulary_size"] ** 0.5) * mean].astype(np.float32)


def fit_probe(run: xr.Dataset, label: Label, k: int, *, center: bool = True, strength: float = STRENGTH) -> xr.Dataset:
    """The probe on the first `k` updates, fitted on all prompts. `save` stores it, and `apply_probe` uses it.

    See `probe` for the arguments.

    Example:
        >>> fitted = tlt.fit_probe(run, "subject", k=2)
    """
    (run,) = with_states([run], center)
    classes = _classes(run, label)
    (depth,) = _depths([k], run.sizes["layer"] - 1)
    require_one_setup(run)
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


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    n = result.attrs.get("n_tested", 0)
    tested = Count(n, result.attrs.get("n_groups", n), "held-out prompts")
    deepest = result.isel(k=-1) if "k" in result.dims else result  # the best depth would be favoured by luck
    if "update" in result.indexes.get("features", ()):
        text = (
            f"the updates of {int(deepest['k'])} block(s) give an AUC of {{auc:.2f}}. "
            "That minus the AUC of the plain state there is {gain_over_state}."
        )
        yield from account.told(text, deepest.sel(features="update"), tested, f"k = {int(deepest['k'])}")


PROBE = Kind("probe", rows=("class", "layer"), details=(("class",),), statistics=_weight_sizes)
PROBE_SWEEP = Kind(
    "probe_sweep",
    title="Probe",
    method="A linear classifier reads the label of held-out prompts from the first k blocks' changes of the logits.",
    tell=_tell,
    rows=("features", "k"),
    details=(("k",),),
)
PROBE_SCORES = Kind(
    "probe_scores",
    rows=("prompt", "class"),
    details=(("prompt",),),
    variables=("class", "probability", "predicted"),
    evidence=("probability",),
)

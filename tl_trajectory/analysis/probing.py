"""How early a label can be read from the updates, and from the scalar baselines."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from ..errors import TrajectoryError, check_count, listing, warn
from ..results.kind import Kind
from ..results.provenance import provenance
from ..results.schema import Array, Layers, as_integers, objects
from .geometry import baseline_names
from .groups import Groups
from .states import squares, updates, with_states

STRENGTH = 10.0
METRICS = ("auc", "f1", "precision", "recall")
Label = str | xr.DataArray


@dataclass(frozen=True)
class Linear:
    """A probe as one linear map from updates over (prompt, layer, axis) to class logits."""

    weight: Array
    intercept: Array

    def probabilities(self, values: Array) -> Array:
        """Over (prompt, class)."""
        found: Array = softmax(np.tensordot(values, self.weight, ((1, 2), (1, 2))) + self.intercept, axis=1)
        return found


class Design:
    """The features of training prompts: each update and their sum, centred, each scaled by one number.

    One number, not one a coordinate, keeps the probe the same under any rotation, and so the same
    as on vocabulary-sized updates. For that reason too, features that outnumber the prompts can be
    rotated into the prompts' span, which changes nothing but the time.
    """

    def __init__(self, values: Array) -> None:
        blocks = np.concatenate([values, values.sum(1, keepdims=True)], 1, dtype=float)
        self.mean = blocks.mean(0)
        blocks -= self.mean
        spread = np.sqrt(squares(blocks).mean(0))[:, None]
        self.scale = np.where(spread > 0, spread, 1)
        blocks /= self.scale
        self.features = self.reduced = blocks.reshape(len(blocks), -1)
        self.back: Array | None = None
        if len(blocks) < min(self.features.shape[1] / 2, 3000):
            energy, vectors = np.linalg.eigh(self.features @ self.features.T)
            if (kept := energy > 1e-12 * energy.max()).any():
                self.reduced, self.back = vectors[:, kept] * energy[kept] ** 0.5, vectors[:, kept] / energy[kept] ** 0.5

    def fit(self, labels: Array, strength: float) -> Linear:
        """L2-regularised logistic regression, folded into a map on the raw updates."""
        model = LogisticRegression(C=strength, max_iter=5000, tol=1e-6).fit(self.reduced, labels)
        weight = model.coef_ if self.back is None else model.coef_ @ self.back.T @ self.features
        weight = weight.reshape(-1, *self.mean.shape) / self.scale
        intercept = model.intercept_ - (weight * self.mean).sum((1, 2))
        if len(weight) == 1:  # two classes have one logit, against 0
            weight, intercept = np.concatenate([0 * weight, weight]), np.r_[0, intercept]
        return Linear(weight[:, :-1] + weight[:, -1:], intercept)


def update_features(run: xr.Dataset, center: bool, k: int) -> Array:
    """The first `k` updates of every prompt."""
    return np.concatenate([update.astype(np.float32) for _, update in updates(run, center, k)])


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
) -> xr.Dataset:
    """Logistic regression on the first k updates and their sum, against baseline features, for each k.

    Gives `auc`, `f1`, `precision` and `recall` on held-out prompts over (features, k), each with its
    standard deviation over seeds (`auc_std` …). The features ``shuffled`` are the updates with
    shuffled training labels. Of two classes the later in sorted order is the positive one; more
    are averaged evenly. Nothing is fitted on test prompts.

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

    Example:
        >>> sweep = tlt.probe(run, "subject", k=[1, 3], seeds=[0])
        >>> sweep.auc.dims
        ('features', 'k')
    """
    runs, seeds = with_states([run] if test is None else [run, test], center), list(seeds)
    classes, depths = _classes(runs[0], label), _depths(k, runs[0].sizes["layer"] - 1)
    check_count("the number of seeds", len(seeds))
    labels = classes.index
    if test is not None:
        labels = np.r_[labels, _test_labels(runs, label, classes, groups)]
    features = {"update": np.concatenate([update_features(part, center, depths[-1]) for part in runs])}
    for name, stored in baseline_names(runs[0], center).items():
        if name != "kl_to_last" and stored in runs[-1]:  # the last layer is not known early
            features[name] = np.concatenate([part[stored].values[:, 1:, None] for part in runs])
    names = [*features, "shuffled"]
    found = np.zeros((len(seeds), len(names), len(depths), len(METRICS)))
    for s, seed in enumerate(seeds):
        if test is None:
            splits = list(_folds(runs[0], classes, groups, folds, seed))
        else:
            splits = [tuple(np.split(np.arange(len(labels)), [len(classes.index)]))]
        rng = np.random.default_rng(seed)
        for train, held_out in splits:
            shuffled = rng.permutation(labels[train])
            for d, depth in enumerate(depths):
                for name, values in features.items():
                    design = Design(values[train, :depth])
                    for tag, taught in {
                        name: labels[train],
                        **({"shuffled": shuffled} if name == "update" else {}),
                    }.items():
                        predicted = design.fit(taught, strength).probabilities(values[held_out, :depth])
                        found[s, names.index(tag), d] += _metrics(labels[held_out], predicted) / len(splits)
    spread = found.std(0, ddof=1) if len(seeds) > 1 else np.full(found.shape[1:], np.nan)
    variables = {name: (("features", "k"), found.mean(0)[..., i]) for i, name in enumerate(METRICS)}
    variables |= {f"{name}_std": (("features", "k"), spread[..., i]) for i, name in enumerate(METRICS)}
    settings = {"label": next(iter(classes.fields)), "classes": listing(classes.names, 100), "seeds": str(seeds)}
    attrs = provenance("probe_sweep", runs[0], center=int(center), strength=strength, folds=len(splits), **settings)
    return xr.Dataset(variables, {"features": objects(names), "k": depths}, attrs)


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


def _folds(
    run: xr.Dataset, classes: Groups, groups: Label | None, folds: int, seed: int
) -> Iterator[tuple[Array, ...]]:
    check_count("folds", folds, 2)
    if len(small := classes.names[classes.sizes < folds]):
        raise TrajectoryError(
            f"Each class needs at least {folds} prompts for {folds} folds: {listing(small)} has fewer."
        )
    # A duplicate must not test its twin, nor a row the others of its parent.
    together = Groups.of(run, groups if groups is not None else "parent" if "rows" in run.attrs else "prompt_hash")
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


def _metrics(labels: Array, probabilities: Array) -> Array:
    binary = probabilities.shape[1] == 2
    auc = roc_auc_score(labels, probabilities[:, 1] if binary else probabilities, multi_class="ovr")
    average = "binary" if binary else "macro"
    precision, recall, f1, _ = precision_recall_fscore_support(
        labels, probabilities.argmax(1), average=average, zero_division=0
    )
    return np.array([auc, f1, precision, recall])


def fit_probe(run: xr.Dataset, label: Label, k: int, *, center: bool = True, strength: float = STRENGTH) -> xr.Dataset:
    """The probe on the first `k` updates, fitted on all prompts. `save` stores it, and `apply_probe` uses it.

    Example:
        >>> fitted = tlt.fit_probe(run, "subject", k=2)
    """
    (run,) = with_states([run], center)
    classes, (depth,) = _classes(run, label), _depths([k], run.sizes["layer"] - 1)
    if run.attrs["edits"] != "[]" or run.attrs["user_hooks"]:
        warn("This run was edited. Pass the same edits to apply_probe.")
    linear = Design(update_features(run, center, depth)).fit(classes.index, strength)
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
PROBE_SWEEP = Kind("probe_sweep", rows=("features", "k"), figures=("probe",))
PROBE_SCORES = Kind(
    "probe_scores",
    rows=("prompt", "class"),
    details=(("prompt",),),
    variables=("class", "probability", "predicted"),
    evidence=("probability",),
)

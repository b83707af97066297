"""The statistics of `skip_sweep`."""

import json
from collections.abc import Iterator

import numpy as np
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, objects, with_variables
from ...stats.independence import group_numbers, groups_of
from ...stats.intervals import mean_interval, nanmean, ratio, with_bounds
from ...stats.ranks import rank_interval
from ...stats.shares import share_interval, shift_of_share
from ..decisions.compare import borderline, flip_statistics
from ..reporting.finding import Account, Count
from .shifts import floor_of, is_clear

MASKS = ("fragile", "critical", "random")
OF_THE_RUN = ("window_rotation", "window_update_size")
FEWEST_WINDOWS = 6  # for a regression on three things


def skip_statistics(result: xr.Dataset) -> xr.Dataset:
    """Table 3's columns for each window and for each kind of window, and what predicts the flips."""
    result = result.drop_dims(["window_kind", "adjusted_for"], errors="ignore")
    # Selecting one prompt, or joining sweeps, repeats what describes the windows for each prompt.
    repeated = [name for name in (*MASKS, *OF_THE_RUN) if name in result and "prompt" in result[name].dims]
    result = result.assign({name: result[name].isel(prompt=0, drop=True) for name in repeated})
    is_borderline = borderline(result["choice_margin"].values)
    groups = groups_of(result)
    flipped = result["flipped"].values
    shift = result["choice_shift"].values
    variables = flip_statistics(flipped, shift, is_borderline, ("window",), groups)
    variables |= with_bounds("flip_rank", ("window",), rank_interval(flipped, groups))
    if "kl" in result:
        unskipped = np.broadcast_to(result["correct"].values[:, None], flipped.shape)
        variables |= with_bounds("accuracy", ("window",), share_interval(result["skipped_correct"].values, groups))
        variables["unskipped_accuracy"] = (("window",), nanmean(unskipped))
        variables |= with_bounds("mean_kl", ("window",), mean_interval(result["kl"].values, groups))
    mean_shift = mean_interval(result.get("shift", result["choice_shift"]).values, groups)
    if "shift" in result:
        variables |= with_bounds("mean_shift", ("window",), mean_shift)
    variables["is_clear"] = (("window",), is_clear(mean_shift, floor_of(result)))
    result = with_variables(result, {"borderline": (("prompt",), is_borderline)} | variables)
    result = _with_kinds(result, is_borderline, groups)
    result = _with_slopes(result, groups)
    return result.assign_attrs(doubts=json.dumps(_overlap(result)))


def _with_kinds(result: xr.Dataset, is_borderline: Array, groups: Array | None) -> xr.Dataset:
    """The rows of Table 3. That of the random windows is their mean, with the paper's deviation between them."""
    masks = {name: result[name].values for name in MASKS if name in result and result[name].any()}
    if not masks:
        return result

    def by_kind(name: str) -> Array:
        return np.stack([result[name].values[:, mask].mean(1) for mask in masks.values()], 1)

    flipped = by_kind("flipped")
    shift = by_kind("choice_shift")
    dims = ("window_kind",)
    variables = flip_statistics(flipped, shift, is_borderline, dims, groups)
    for name in ("flip_share", "borderline_flip_share"):
        deviations = [result[name].values[mask].std(ddof=1) if mask.sum() > 1 else np.nan for mask in masks.values()]
        variables[f"{name}_std"] = (dims, np.array(deviations))
    if "fragile" in masks:
        minus_fragile = shift_of_share(flipped - flipped[:, :1], groups)
        minus_fragile[:, 0] = 0  # the fragile window differs from itself by exactly nothing
        variables |= with_bounds("minus_fragile", dims, minus_fragile)
    named = {f"window_kind_{name}": item for name, item in variables.items()}
    return with_variables(result.assign_coords(window_kind=objects(masks)), named)


def _with_slopes(result: xr.Dataset, groups: Array | None) -> xr.Dataset:
    """The change of the flip share with one deviation of the windows' rotation: alone, and with others held fixed."""
    if "window_rotation" not in result:
        return result
    is_used = ~np.isnan(result["window_rotation"].values)
    if is_used.sum() < FEWEST_WINDOWS:
        return result
    rotation = result["window_rotation"].values[is_used]
    size = result["window_update_size"].values[is_used]
    depth = result["window"].values[is_used]
    rotation = ratio(rotation - rotation.mean(), rotation.std())
    flipped = result["flipped"].values[:, is_used].astype(float)
    constant = np.ones(len(depth))
    adjustments = {"nothing": [constant], "depth and update size": [constant, depth, np.log(size.clip(1e-30))]}
    slopes = []
    correlations = []
    for columns in adjustments.values():
        held = np.stack(columns, 1)
        leftover = np.eye(len(held)) - held @ np.linalg.pinv(held)
        own_rotation = leftover @ rotation
        own_flips = leftover @ flipped.mean(0)
        slopes.append(mean_interval(flipped @ ratio(own_rotation, own_rotation @ own_rotation), groups))
        correlations.append(ratio(own_rotation @ own_flips, np.linalg.norm(own_rotation) * np.linalg.norm(own_flips)))
    variables: Variables = with_bounds("rotation_slope", ("adjusted_for",), np.stack(slopes, 1))
    variables["rotation_correlation"] = (("adjusted_for",), np.array(correlations))
    return with_variables(result.assign_coords(adjusted_for=objects(adjustments)), variables)


def _overlap(result: xr.Dataset) -> list[str]:
    if not all(name in result and result[name].any() for name in ("fragile", "critical")):
        return []
    fragile = int(result["window"].values[result["fragile"].values][0])
    critical = int(result["window"].values[result["critical"].values][0])
    n_shared = result.attrs["width"] - abs(fragile - critical)
    if n_shared <= 0:
        return []
    return [
        f"The fragile and the critical window share {n_shared} of their {result.attrs['width']} blocks, so their "
        'contrast says little. Use a smaller width, or windows="all" with run=, which relates flips to rotation.'
    ]


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    count = Count.of(group_numbers(result))
    ends = []
    for window in (result["flip_share"].idxmin().item(), result["flip_share"].idxmax().item()):
        share = account.cite(result.sel(window=window), "flip_share", count, ".0%", subject=f"block {window:g}")
        ends.append(f"{share}, starting at block {window:g}")
    yield f"Of the choices of {count}, skipping changes from {ends[0]}, to {ends[1]}."


SKIP_SWEEP = Kind(
    "skip_sweep",
    title="Skipping blocks",
    method=lambda sweep: (
        f"A window of {sweep.attrs['width']} block(s) is left out of the model, at each depth in turn."
    ),
    tell=_tell,
    rows=("window",),
    details=(("prompt", "window"), ("window_kind",), ("adjusted_for",)),
    variables=(
        *"window fragile critical random flipped choice_shift choice_margin borderline median_choice_shift".split(),
        *with_intervals(
            [
                "flip_share",
                "borderline_flip_share",
                "mean_choice_shift",
                "accuracy",
                "mean_kl",
                "flip_rank",
                "mean_shift",
            ]
        ),
        *"shift is_clear skipped_correct unskipped_accuracy window_kind adjusted_for".split(),
    ),
    statistics=skip_statistics,
    effects=("shift", "choice_shift"),
    over={"window": ("shift", "flipped", "choice_shift", "skipped_correct", "kl", *MASKS, *OF_THE_RUN)},
    evidence=("choice_margin",),
    decided=("choice_shift", "shift"),
)

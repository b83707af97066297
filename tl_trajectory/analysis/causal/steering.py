"""The statistics of `find_direction` and `steering_sweep`, and the kind of `generate`'s result."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError
from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, with_variables
from ...stats.intervals import mean_interval, nanmean, ratio, with_bounds
from ...stats.shares import auc_interval, auc_parts, placements, share_interval

CELLS = ("layer", "dose")
N_FOLDS = 5


def _difference(streams: Array, is_first: Array) -> Array:
    return np.asarray(streams[is_first].mean(0) - streams[~is_first].mean(0))


def direction_variables(streams: Array, is_first: Array, texts: Array, n_controls: int, seed: int) -> Variables:
    """From streams over (prompt, layer, hidden). Prompts of one text stay in one fold."""
    rng = np.random.default_rng(seed)
    text_of = pd.factorize(texts)[0]
    rarest = min(len(set(text_of[members])) for members in (is_first, ~is_first))
    if rarest < 2:
        raise TrajectoryError("Each set needs at least two different prompts, so that some can be held out.")
    text_is_first = is_first[np.unique(text_of, return_index=True)[1]]
    fold = np.argsort(np.lexsort([rng.random(len(text_is_first)), text_is_first]))[text_of] % min(N_FOLDS, rarest)
    projection = np.zeros(streams.shape[:2])
    for is_held in (fold == number for number in np.unique(fold)):
        if len(set(is_first[~is_held])) < 2:
            raise TrajectoryError("The two sets share their texts, so nothing tells them apart.")
        own = _difference(streams[~is_held], is_first[~is_held])
        middle = streams[~is_held & ~is_first].mean(0) + own / 2
        projection[is_held] = np.nan_to_num(
            ratio(np.vecdot(streams[is_held] - middle, own), np.linalg.norm(own, axis=-1))
        )
    placed = [placements(of_layer, is_first) for of_layer in projection.T]
    # Folds share their training prompts, which about doubles the variance.
    parts = 2**0.5 * np.stack([auc_parts(own, is_first, text_of) for own in placed], 1)
    auc = auc_interval(np.array([own[is_first].mean() for own in placed]), parts, rarest)
    direction = _difference(streams, is_first)
    controls = np.stack([_difference(streams, rng.permutation(is_first)) for _ in range(n_controls)])
    return with_bounds("auc", ("layer",), auc) | {
        "length": (("layer",), np.linalg.norm(direction, axis=-1)),
        "direction": (("layer", "hidden"), direction),
        "control_direction": (("control", "layer", "hidden"), controls),
        "is_first": (("prompt",), is_first),
        "projection": (("prompt", "layer"), projection),
    }


def steering_statistics(result: xr.Dataset) -> xr.Dataset:
    """Each cell's effect beside its controls', and the best cell."""
    shift = result["shift"].transpose("prompt", *CELLS).values
    controls = result["control_shift"].transpose("prompt", "control", *CELLS).values
    variables = with_bounds("mean_shift", CELLS, mean_interval(shift))
    variables |= with_bounds("flip_share", CELLS, share_interval(result["flipped"].transpose("prompt", *CELLS).values))
    variables |= {"control_least": (CELLS, controls.mean(0).min(0)), "control_most": (CELLS, controls.mean(0).max(0))}
    cost = result["loss_rise"].transpose(*CELLS).where(result["dose"] != 0, np.inf).values.ravel()
    is_affordable = cost <= max(result.attrs["max_cost"], cost.min())
    chooses = result["chooses"].values.astype(bool)
    # Every direction picks its own best cell, or the real one would have the advantage of the choice.
    by_direction = np.concatenate([shift[:, None], controls], 1).reshape(len(shift), -1, cost.size)
    chosen_means = np.nan_to_num(nanmean(by_direction[chooses]))
    directions = np.arange(len(chosen_means))
    best = np.where(is_affordable, np.abs(chosen_means), -1).argmax(1)
    held = by_direction[~chooses][:, directions, best]
    real, *others = nanmean(held) * np.sign(chosen_means[directions, best])
    layer, dose = np.unravel_index(best[0], shift.shape[1:])
    scalars = {
        "best_layer": result["layer"].values[layer],
        "best_dose": result["dose"].values[dose],
        "best_control_shift": np.max(others),
        "is_finding": real > max(0, *others),
    }
    variables |= {name: ((), np.array(value)) for name, value in scalars.items()}
    variables |= with_bounds("best_shift", (), mean_interval(held[:, 0]))
    doubts = []
    if cost.min() > result.attrs["max_cost"]:
        doubts.append(f"Every dose costs more than max_cost={result.attrs['max_cost']}. Try smaller doses=.")
    return with_variables(result, variables).assign_attrs(doubts=json.dumps(doubts))


def steering_finding(result: xr.Dataset) -> str:
    """The best cell, in words."""
    result = steering_statistics(result)
    best = result.sel(layer=result["best_layer"], dose=result["best_dose"])
    verdict = "That exceeds" if best["is_finding"] else "That is no finding, since it does not exceed"
    shift, low, high = (float(best[name]) for name in with_intervals(["best_shift"]))
    return (
        f"A dose of {float(best['best_dose']):g} after block {int(best['best_layer'])} moves the metric of held-out "
        f"prompts by {shift:+.2f} [{low:+.2f}, {high:+.2f}], and the loss on ordinary text by "
        f"{float(best['loss_rise']):+.2f}. {verdict} all {result.sizes['control']} directions from shuffled labels, "
        f"whose best reaches {float(best['best_control_shift']):.2f}."
    )


COMPLETIONS = Kind(
    "completions",
    rows=("prompt",),
    details=(("prompt",),),
    variables=tuple("completion n_new_tokens hit_limit log_probability top_log_probability new_id new_token".split()),
    evidence=("top_log_probability", "new_id", "log_probability", "lead"),
)
DIRECTION = Kind(
    "direction",
    rows=("layer",),
    details=(("layer", "rank"), ("prompt", "layer")),
    figures=("direction",),
    variables=(
        *"direction control_direction control length is_first projection promoted suppressed".split(),
        *with_intervals(["auc"]),
    ),
)
STEERING_SWEEP = Kind(
    "steering_sweep",
    rows=CELLS,
    details=(("example", *CELLS), ("prompt", *CELLS)),
    figures=("steering",),
    variables=(
        *"""dose control example shift control_shift flipped chooses completion plain_loss control_least control_most
        best_layer best_dose best_control_shift is_finding""".split(),
        *with_intervals(["mean_shift", "flip_share", "loss_rise", "kl", "best_shift"]),
    ),
    statistics=steering_statistics,
    over=dict.fromkeys(CELLS, ("shift", "control_shift", "flipped", *with_intervals(["loss_rise", "kl"]))),
    caveat=steering_finding,
    effects=("shift",),
    evidence=("shift",),
)

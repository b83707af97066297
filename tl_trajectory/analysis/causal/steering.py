"""The statistics of `find_direction` and `steering_sweep`."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, listing
from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, with_variables
from ...stats.independence import group_numbers, groups_of
from ...stats.intervals import mean_interval, nanmean, ratio, t_quantile, with_bounds
from ...stats.shares import Z, auc_interval, auc_parts, placements, share_interval
from ...stats.shuffles import balanced_shuffle, folds, free_shuffles, mean_weights
from ..catalog import restated
from ..reporting.finding import Account, Count, in_units, metric_of
from ..reporting.largest import tell_largest
from .shifts import SHIFT_VARIABLES, marked

CELLS = ("layer", "dose")
BY_CELL = ("shift", "control_shift", "flipped", *with_intervals(["loss_rise", "kl"]))
BY_LAYER = ("direction", "control_direction", "shuffled_length")
FOR_THE_VERDICT = ("direction_length", "shuffled_length", "control_factor")
N_FOLDS = 5
N_SHUFFLES = 19  # to exceed so many is a test at 5%
NEGLIGIBLE = 1e-5  # a direction of this share of its controls' length is what rounding left of none
SAME_LENGTH = 1e-3  # lengths within this share of each other count as equal


def direction_variables(
    streams: Array, is_first: Array, groups: Array, n_controls: int, seed: int, precision: float = 0.0
) -> Variables:
    """From streams over (prompt, layer, hidden), each of which rounding moves by `precision` times its length.

    Where rounding can explain a layer's direction, it is 0.
    """
    rng = np.random.default_rng(seed)
    groups = np.unique(groups, return_inverse=True)[1]
    rounding = precision * np.linalg.norm(streams, axis=-1).mean(0) * np.linalg.norm(mean_weights(is_first))
    streams = streams - streams.mean(0)
    direction = _weighted(mean_weights(is_first), streams)
    is_real = _length(direction) > rounding
    if not is_real.any():
        raise TrajectoryError(
            "The two sets have the same mean stream at every layer, to within rounding, so there is no direction. "
            "They must differ in the tokens that are fed, at or before the position that is read."
        )
    direction[~is_real] = 0
    streams[:, ~is_real] = 0
    length = _length(direction)
    held_out = _held_out_separation(streams, is_first, groups, rng)
    controls = _weighted(np.stack([balanced_shuffle(is_first, groups, rng) for _ in range(n_controls)]), streams)
    controls *= np.nan_to_num(ratio(length, _length(controls)))[..., None]
    shuffles = free_shuffles(is_first, groups, N_SHUFFLES, rng)
    shuffled_length = np.full_like(length, np.nan)
    if len(shuffles) == N_SHUFFLES:
        shuffled_length = _length(_weighted(np.stack(shuffles), streams)).max(0)
    return held_out | {
        "length": (("layer",), length),
        "shuffled_length": (("layer",), shuffled_length),
        "direction": (("layer", "hidden"), direction),
        "control_direction": (("control", "layer", "hidden"), controls),
        "is_first": (("prompt",), is_first),
    }


def _weighted(weights: Array, streams: Array) -> Array:
    return np.tensordot(weights.astype(streams.dtype), streams, 1)


def _length(vectors: Array) -> Array:
    return np.asarray(np.linalg.norm(vectors, axis=-1))


def _held_out_separation(streams: Array, is_first: Array, groups: Array, rng: np.random.Generator) -> Variables:
    """Each prompt's projection on the direction of the other folds, and the AUC of those."""
    rarest = min(len(set(groups[members])) for members in (is_first, ~is_first))
    if rarest < 2:
        raise TrajectoryError(
            "Each set needs prompts of at least two groups, so that some can be held out. Prompts are one group if "
            "they are fed alike, or share an `item` or the field that groups= names. Add others, or change groups=."
        )
    fold = folds(is_first, groups, min(N_FOLDS, rarest), rng)
    projection = np.zeros(streams.shape[:2])
    for is_held in (fold == number for number in np.unique(fold)):
        weights = mean_weights(is_first, ~is_held)
        direction = _weighted(weights, streams)
        middle = _weighted(np.abs(weights) / 2, streams)
        projection[is_held] = np.nan_to_num(ratio(np.vecdot(streams[is_held] - middle, direction), _length(direction)))
    placed = [placements(of_layer, is_first) for of_layer in projection.T]
    # Folds share their training prompts, which about doubles the variance.
    parts = 2**0.5 * np.stack([auc_parts(own, is_first, groups) for own in placed], 1)
    auc = auc_interval(np.array([own[is_first].mean() for own in placed]), parts, rarest)
    return with_bounds("auc", ("layer",), auc) | {"projection": (("prompt", "layer"), projection)}


def direction_at(found: xr.Dataset, layers: Sequence[int]) -> xr.Dataset:
    """A result of `find_direction` at these layers, in their order. Each must be there, and point somewhere."""
    if "layer" not in found.dims:  # one was selected
        found = found[[name for name in BY_LAYER if name in found]].expand_dims("layer")
    present = found["layer"].values
    if not layers or not set(layers) <= set(present):
        raise TrajectoryError(
            f"layers={list(layers)} must name at least one block, and only those at which the result has a direction: "
            f"{listing(present, 20)}."
        )
    found = found.sel(layer=list(layers))
    negligible = NEGLIGIBLE * _control_lengths(found).max(0) if "control" in found.dims else 0
    is_zero = _length(found["direction"].values) <= negligible
    if is_zero.any():
        raise TrajectoryError(
            f"The direction has no length at layer {listing(found['layer'].values[is_zero])}, since its two sets do "
            "not differ there by more than rounding. Choose another layer, or sets that differ in what is fed."
        )
    return found


def _control_lengths(found: xr.Dataset) -> Array:
    return _length(found["control_direction"].transpose("control", "layer", "hidden").values)


def verdict_variables(found: xr.Dataset) -> Variables:
    """What a sweep keeps of its direction for the verdict; nothing where the controls are no fair test."""
    length = _length(found["direction"].values)
    are_as_long = np.allclose(_control_lengths(found), length, rtol=SAME_LENGTH, atol=0)
    if "shuffled_length" not in found or not are_as_long:
        return {}
    # The controls share the dimensions that they span, and so judge chance as a t test with so many degrees would.
    n_spanned = np.linalg.matrix_rank(found["control_direction"].transpose("layer", ...).values, rtol=SAME_LENGTH)
    factor = t_quantile(n_spanned) / Z
    by_layer = (length, found["shuffled_length"].values, factor)
    return {name: (("layer",), values) for name, values in zip(FOR_THE_VERDICT, by_layer, strict=True)}


def steering_statistics(result: xr.Dataset) -> xr.Dataset:
    """Each cell's effect beside its controls', and the best cell."""
    groups = groups_of(result)
    shift = result["shift"].transpose("prompt", *CELLS).values
    flipped = result["flipped"].transpose("prompt", *CELLS).values
    variables = with_bounds("mean_shift", CELLS, mean_interval(shift, groups))
    variables |= with_bounds("flip_share", CELLS, share_interval(flipped, groups))
    result = marked(with_variables(result, variables))
    if "control_shift" not in result:
        return result
    controls = result["control_shift"].transpose("prompt", "control", *CELLS).values
    variables = {"control_least": (CELLS, controls.mean(0).min(0)), "control_most": (CELLS, controls.mean(0).max(0))}
    cost = _costs(result).ravel()
    is_candidate = cost <= max(result.attrs["max_cost"], cost.min())  # the cheapest, where none is within the limit
    chooses = result["chooses"].values.astype(bool)
    # Every direction picks its own best cell, or the real one would have the advantage of the choice.
    by_direction = np.concatenate([shift[:, None], controls], 1).reshape(len(shift), -1, cost.size)
    chosen_means = np.nan_to_num(nanmean(by_direction[chooses]))
    directions = np.arange(len(chosen_means))
    best = np.where(is_candidate, np.abs(chosen_means), -1).argmax(1)
    held = np.where(chooses[:, None], np.nan, by_direction[:, directions, best])
    real, *others = nanmean(held) * np.sign(chosen_means[directions, best])
    layer, dose = np.unravel_index(best[0], shift.shape[1:])
    doubts = [f"There can be no finding, since {reason}. {remedy}" for reason, remedy in _obstacles(result).items()]
    at_best = result.isel(layer=layer)
    is_finding = not doubts and _is_long(at_best) and real > float(at_best["control_factor"]) * max(0, *others)
    scalars = {
        "best_layer": result["layer"].values[layer],
        "best_dose": result["dose"].values[dose],
        "best_control_shift": np.max(others),
        "is_finding": is_finding,
    }
    variables |= {name: ((), np.array(value)) for name, value in scalars.items()}
    confirmed = mean_interval(held[:, 0], groups)
    variables |= with_bounds("best_shift", (), confirmed)
    # The same in the best cell's row, so that the table holds what the findings say.
    in_its_row = np.full((4, *shift.shape[1:]), np.nan)
    in_its_row[:, layer, dose] = [*confirmed, np.max(others)]
    variables |= with_bounds("confirmed_shift", CELLS, in_its_row[:3]) | {
        "confirmed_control_shift": (CELLS, in_its_row[3])
    }
    return with_variables(result, variables).assign_attrs(doubts=json.dumps(doubts))


def _costs(sweep: xr.Dataset) -> Array:
    """Over (layer, dose). A dose of 0 can never be afforded."""
    return sweep["loss_rise"].transpose(*CELLS).where(sweep["dose"] != 0, np.inf).values


def is_affordable(sweep: xr.Dataset) -> bool:
    """Whether any dose costs at most `max_cost`."""
    return bool(_costs(sweep).min() <= sweep.attrs["max_cost"])


def has_fair_controls(sweep: xr.Dataset) -> bool:
    """Whether the controls were as long as the direction."""
    return "direction_length" in sweep


def _is_long(at_layer: xr.Dataset) -> bool:
    return bool(at_layer["direction_length"] > (1 + SAME_LENGTH) * at_layer["shuffled_length"])


def _obstacles(sweep: xr.Dataset) -> dict[str, str]:
    """Each reason why no effect of this sweep can be a finding, however large it is, with its remedy."""
    remedies = {}
    if not has_fair_controls(sweep):
        remedies["the controls were not scaled to the direction's length, and so give no verdict"] = (
            "Run find_direction and steering_sweep again."
        )
    elif sweep["shuffled_length"].isnull().any():
        remedies[f"the direction rests on too few groups for {N_SHUFFLES} different shuffles of its labels"] = (
            "Find it from more prompts, such as six pairs or more."
        )
    if sweep.sizes["control"] < N_SHUFFLES:
        remedies[f"there are only {sweep.sizes['control']} controls"] = f"Keep at least {N_SHUFFLES}."
    if not is_affordable(sweep):
        remedies[f"every dose costs more than max_cost={sweep.attrs['max_cost']}"] = (
            "The best cell is only the cheapest. Try smaller doses=."
        )
    return remedies


def _method(sweep: xr.Dataset) -> str:
    return (
        f"What is added to the model's stream, after one block at a time, is {sweep.attrs.get('steered', 'a vector')}. "
        "A dose is the multiple of it that is added. Its cost is the rise of the loss on ordinary text, in nats a "
        f"token. A dose that costs more than {sweep.attrs['max_cost']:g} cannot be the best."
    )


def _tell(sweep: xr.Dataset, account: Account) -> Iterator[str]:
    """The best cell and the verdict on it."""
    if "control_shift" not in sweep:
        yield from tell_largest(sweep, account)
        yield "Plain vectors have no controls, so there is no verdict. Any vector as long might do as much."
        return
    best = sweep.sel(layer=sweep["best_layer"], dose=sweep["best_dose"])
    cell = f"layer {int(best['layer'])}, dose {float(best['dose']):g}"
    held = Count.of(group_numbers(sweep)[~sweep["chooses"].values.astype(bool)], "held-out prompts")
    tested = f"against {sweep.sizes['control']} controls"
    shift = account.cite(
        best, "confirmed_shift", held, subject=cell, correction=tested, is_clear=bool(best["is_finding"])
    )
    n_texts = sweep.attrs.get("n_texts", 0)
    cost = account.cite(best, "loss_rise", Count(n_texts, n_texts, "ordinary texts"), subject=cell)
    yield f"The best is {cell}. It shifts {metric_of(sweep)} of {held} by {shift}{in_units(sweep)}, and costs {cost}."
    if obstacles := _obstacles(sweep):
        yield f"That is no finding, since {', and '.join(obstacles)}."
    elif not _is_long(best):
        yield "That is no finding, since the two sets differ no more there than by chance."
    else:
        controls = (
            f"all {sweep.sizes['control']} directions from shuffled labels, which are as long as the real one, and "
            f"whose best shift has a size of {account.cite(best, 'confirmed_control_shift', held, '.2f')}"
        )
        if best["is_finding"]:
            yield f"That exceeds {controls}."
            return
        n_controls = sweep.sizes["control"]
        factor = account.cite(best, "control_factor", Count(n_controls, n_controls, "controls"), ".2f")
        yield f"That is no finding, since it does not exceed {controls}, by the factor {factor} that chance allows."


def _tell_direction(found: xr.Dataset, account: Account) -> Iterator[str]:
    if "layer" in found.dims and "prompt" in found.dims:
        middle = found.isel(layer=found.sizes["layer"] // 2)  # the best layer would be favoured by luck
        layer = f"layer {int(middle['layer'])}"
        auc = account.cite(middle, "auc", Count.of(group_numbers(found)), ".2f", subject=layer)
        yield f"At {layer}, halfway, the direction has a held-out AUC of {auc}, over {auc.count}."


DIRECTION = Kind(
    "direction",
    method="The direction is the difference of the mean streams of two sets of prompts.",
    tell=_tell_direction,
    rows=("layer",),
    details=(("layer", "rank"), ("prompt", "layer")),
    variables=(
        *"""direction control_direction control length shuffled_length is_first contrast_group projection promoted
        suppressed""".split(),
        *with_intervals(["auc"]),
    ),
)
STEERING_SWEEP = Kind(
    "steering_sweep",
    title="Steering",
    method=_method,
    tell=_tell,
    rows=CELLS,
    details=(("example", *CELLS), ("prompt", *CELLS), ("layer",)),
    variables=(
        *"""dose control example shift control_shift flipped chooses completion plain_loss control_least
        control_most best_layer best_dose best_control_shift confirmed_control_shift is_finding""".split(),
        *FOR_THE_VERDICT,
        *SHIFT_VARIABLES,
        *with_intervals(["flip_share", "loss_rise", "kl", "best_shift", "confirmed_shift"]),
    ),
    statistics=steering_statistics,
    over={"layer": (*BY_CELL, *FOR_THE_VERDICT), "dose": BY_CELL},
    caveat=lambda sweep: " ".join(_tell(restated(sweep), Account())),  # no reader of the table may miss the verdict
    effects=("shift",),
    evidence=("shift",),
)

"""Whether a trajectory has settled, and on what."""

import re
from collections.abc import Iterable
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError, check_count, check_number, check_seed, warn
from ...results.doubts import keeps_doubts
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.record import Record
from ...results.schema import NOTICEABLE, Array, Result, Variables, as_integers, over, with_variables
from ...results.setups import with_setup
from ...stats.groups import Groups
from ...stats.independence import derived_from, groups_of, prompt_coords
from ...stats.intervals import with_bounds
from ...stats.shares import share_interval
from .contest import has_target, with_margins

FLOOR = 0.3
FLOORS = (0.1, 0.3, 0.5, 1.0)
STEADINESS = ("stable", "unstable")
OUTCOMES = ("correct", "wrong")
OF_A_TARGET = re.compile(r"(stable|unstable)_(.+)_(leads|trails)", re.DOTALL)


def default_tail(n_layers: int) -> int:
    """The paper's 8 of 28 layers, scaled down for shallower models."""
    return min(8, max(2, round(8 * n_layers / 28)), n_layers)


def skipped_in_tail(run: xr.Dataset, tail: int) -> list[int]:
    """The skipped blocks across which the tail's margins are compared."""
    skipped = Record(run).skipped_layers
    return [layer for layer in skipped if layer > run.sizes["layer"] - tail]


def _outcomes(target: str | None) -> tuple[str, str]:
    return (f"{target}_leads", f"{target}_trails") if target else OUTCOMES


def as_of_an_answer(regime: str) -> str:
    """What a regime of another target would be called if that were the answer; any other name as it is."""
    match = OF_A_TARGET.fullmatch(regime)
    return f"{match[1]}_{OUTCOMES[match[3] == 'trails']}" if match else regime


def regime_labels(
    correct: Array, tail_flips: Array, tail_boundary: Array, floor: float = FLOOR, target: str | None = None
) -> Array:
    """The rule itself, on one row a prompt; `correct` is NaN where there is no answer."""
    unstable = (np.asarray(tail_flips) > 0) | (np.asarray(tail_boundary) < floor)
    correct = np.asarray(correct, float)
    steadiness = np.where(unstable, "unstable", "stable").astype(object)
    leading, trailing = _outcomes(target)
    outcome = np.select([np.isnan(correct), correct == 0], ["", f"_{trailing}"], f"_{leading}").astype(object)
    return steadiness + outcome


def count_flips(margin: Array) -> Array:
    """Changes of sign along the layers, zeros ignored."""
    sign = np.sign(margin)
    latest = np.maximum.accumulate(np.where(sign != 0, np.arange(sign.shape[1]), 0), axis=1)
    held = np.take_along_axis(sign, latest, 1)
    return (held[:, 1:] * held[:, :-1] < 0).sum(1)


def checked_tail(n_layers: int, tail: int | None, floor: float) -> int:
    """The tail to use, once both settings are known to be in range."""
    check_count("tail", tail, optional=True)
    check_number("floor", floor)
    tail = default_tail(n_layers) if tail is None else tail
    if tail > n_layers or floor < 0:
        raise TrajectoryError(f"tail={tail} must be from 1 to {n_layers}, and floor={floor} at least 0.")
    return tail


def settle(margin: Array, answered: Array, tail: int, floor: float, target: str | None = None) -> dict[str, Array]:
    """The variables of `stability`, from margins over (prompt, layer). `target` names what they follow."""
    tail_flips = count_flips(margin[:, -tail:])
    tail_boundary = np.abs(margin[:, -tail:]).min(1)
    holds = (margin * np.sign(margin[:, -1:]) >= floor) & (margin[:, -1:] != 0)
    n_held = np.logical_and.accumulate(holds[:, ::-1], axis=1).sum(1)
    leads = np.where(answered, margin[:, -1] > 0, np.nan)
    return {
        "regime": regime_labels(leads, tail_flips, tail_boundary, floor, target),
        "flips": count_flips(margin),
        "tail_flips": tail_flips,
        "tail_boundary": tail_boundary,
        "commitment_layer": np.where(n_held > 0, margin.shape[1] - n_held, np.nan),
    }


def settle_run(run: xr.Dataset, tail: int | None, floor: float) -> dict[str, Array]:
    """The variables of `stability`, from a run."""
    tail = checked_tail(run.sizes["layer"], tail, floor)
    return settle(run["margin"].values, has_target(run), tail, floor, Record(run).target)


@keeps_doubts
def stability(run: xr.Dataset, *, tail: int | None = None, floor: float = FLOOR) -> xr.Dataset:
    """How settled each prompt is: its regime, and the quantities behind it.

    `flips` counts the margin's changes of sign, `tail_flips` those in the tail, and `tail_boundary` is
    the smallest ``|margin|`` there. `commitment_layer` is the first layer from which the final sign
    holds with ``|margin| ≥ floor``; NaN if there is none.

    These follow the margin, which knows the gold answer. To predict errors, use `early_exit`, which does not.

    Args:
        run: A run with margins.
        tail: How many last layers must be settled; by default ``min(8, max(2, round(8L/28)))``.
        floor: The smallest ``|margin|`` that counts as settled.

    Example:
        >>> settled = tlt.stability(run, floor=0.5).commitment_layer
    """
    run = with_margins(run)
    tail = checked_tail(run.sizes["layer"], tail, floor)
    values = settle_run(run, tail, floor)
    _warn_of_noise(run, values["tail_boundary"], floor)
    attrs = provenance("stability", run, tail=tail, floor=floor)
    result = xr.Dataset(coords={"prompt": run["prompt"].values}, attrs=attrs)
    return derived_from(run, with_variables(result, over(("prompt",), **values)))


def _warn_of_noise(run: xr.Dataset, tail_boundary: Array, floor: float) -> None:
    noise = Record(run).noise
    doubtful = int((np.abs(tail_boundary - floor) < noise).sum())
    if 0 < floor < noise or (doubtful and noise > NOTICEABLE):
        warn(
            f"The margin noise in {run.attrs['dtype']} is up to {noise:.2g}, against floor={floor}. For {doubtful} of "
            f"{len(tail_boundary)} prompts, another batch could change whether they are stable."
        )


@keeps_doubts
def regimes(run: xr.Dataset, *, tail: int | None = None, floor: float = FLOOR) -> xr.DataArray:
    """Each prompt's regime, such as ``stable_correct``; just ``stable`` or ``unstable`` without an answer.

    Correct: the final margin is above 0. Stable: over the last `tail` layers the margin keeps its
    sign and stays at least `floor` from 0. See `stability` for the arguments. Where the margin follows another
    target, the names say so: ``stable_B_leads`` and ``stable_B_trails`` after ``margins(run, target="B")``.

    Example:
        >>> unsettled = run.sel(prompt=tlt.regimes(run) == "unstable_correct")
    """
    settled = stability(run, tail=tail, floor=floor)
    regime = settled["regime"].assign_coords(prompt_coords(settled)).assign_attrs(settled.attrs, kind="regimes")
    return with_setup(regime, settled)


def regime_sensitivity(
    run: xr.Dataset, *, tails: Iterable[int] | None = None, floors: Iterable[float] = FLOORS
) -> pd.DataFrame:
    """How many prompts each regime has under other settings: one row for each tail and floor.

    Example:
        >>> table = tlt.regime_sensitivity(run, tails=[2, 3])
    """
    run = with_margins(run)
    n_layers = run.sizes["layer"]
    usual = default_tail(n_layers)
    tails = sorted({max(1, usual // 2), usual, min(n_layers, usual * 3 // 2)}) if tails is None else tails
    settings = list(product(as_integers("tails", tails), floors if isinstance(floors, Iterable) else [floors]))
    if not settings:
        raise TrajectoryError("tails= and floors= each need at least one value.")
    counts = {}
    for tail, floor in settings:
        regime = settle_run(run, tail, floor)["regime"]
        counts[tail, floor] = pd.Series(regime).value_counts()
    table = pd.DataFrame(counts).T.rename_axis(["tail", "floor"])
    return table.reindex(columns=regime_names(table.columns)).fillna(0).astype(int)


def regime_names(present: Iterable[object]) -> list[str]:
    """The regimes to tabulate: each whole family of which one occurs. Those without an answer come last."""
    occurring = set(map(str, present))
    targets = sorted({match[2] for match in map(OF_A_TARGET.fullmatch, occurring) if match})
    families = [list(map("_".join, product(STEADINESS, _outcomes(target)))) for target in (None, *targets)]
    return [name for family in (*families, STEADINESS) if occurring.intersection(family) for name in family]


@keeps_doubts
def balanced_subset(run: xr.Dataset, n: int, *, by: str | xr.DataArray | None = None, seed: int = 0) -> xr.Dataset:
    """A run of `n` random prompts from each regime, or from each value of `by`. Warns where there are fewer.

    Example:
        >>> subset = tlt.balanced_subset(run, 2, by="subject")
    """
    check_seed(seed)
    check_count("n", n)
    groups = Groups.of(run, regimes(run) if by is None else by)
    rng = np.random.default_rng(seed)
    sizes = dict.fromkeys(regime_names(groups.names), 0) | dict(zip(groups.names, groups.sizes, strict=True))
    if short := [f"{name} has {size}" for name, size in sizes.items() if size < n]:
        warn(f"The subset is not balanced: {n} prompts were asked of each, but {', '.join(short)}.")
    rows = np.concatenate([rng.permutation(members)[:n] for members in groups.members()])
    return run.isel(prompt=np.sort(rows)).assign_attrs(seed=seed)


def regime_shares(settled: Result) -> xr.Dataset:
    """The count and share of each regime, and the median commitment layer, from `stability` or `regimes`."""
    if isinstance(settled, xr.DataArray):
        settled = settled.to_dataset(name="regime").assign_attrs(settled.attrs)
    regime = settled["regime"].values
    shares: Variables = {}
    for name in regime_names(regime):
        shares[name] = ((), np.array((regime == name).sum()))
        shares |= with_bounds(f"{name}_share", (), share_interval(regime == name, groups_of(settled)))
    if "commitment_layer" in settled:
        committed = settled["commitment_layer"].dropna("prompt").values
        shares["commitment_layer"] = ((), np.array(np.median(committed) if len(committed) else np.nan))
    return xr.Dataset(shares, attrs=settled.attrs)


STABILITY = Kind(
    "stability",
    statistics=regime_shares,
    caveat=lambda result: "Margins know the gold answer, so these are no fair predictors of errors. See early_exit.",
)
REGIME_LABELS = Kind("regimes", statistics=regime_shares)

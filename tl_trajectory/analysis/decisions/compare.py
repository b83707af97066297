"""Two runs, prompt by prompt."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, listing, warn
from ...results.doubts import keeps_doubts
from ...results.kind import Kind
from ...results.provenance import differences
from ...results.record import Record
from ...results.schema import Array, Variables, objects, with_variables
from ...results.selection import require
from ...results.storage.upgrades import keeps_its_statistics, require_same_joins
from ...stats.independence import among, derived_from, group_numbers, groups_of, require_one_sample
from ...stats.intervals import mean_interval, nanmean, with_bounds
from ...stats.shares import share_interval, shift_of_share
from ..causal.texts import COMPLETIONS, compare_texts, comparison_attrs, how_compared, pairing_order
from ..reporting.finding import SMALLEST, Account, Count
from .chance import Chance
from .contest import Contest, has_target, margin_unit, predictions_of
from .regimes import FLOOR, regime_names, skipped_in_tail, stability

BORDERLINE = 0.2
PARTED = 0.5  # of the largest mean distance between two runs' margins; another wording alone gives a fifth of it
# The attributes whose differences a comparison names.
TOLD = """model revision weights dtype weight_processing stack lens answers option_tokens template tokenization edits
user_hooks""".split()


def borderline(margin: Array) -> Array:
    """The fifth of prompts whose margins are nearest 0."""
    chosen = np.zeros(len(margin), bool)
    chosen[np.argsort(np.abs(margin), kind="stable")[: max(1, round(BORDERLINE * len(margin)))]] = True
    return chosen


def flip_statistics(
    flipped: Array, shift: Array, is_borderline: Array, dims: tuple[str, ...], groups: Array | None = None
) -> Variables:
    """The columns of the first paper's Table 3, from values over (prompt, *dims)."""
    borderline_groups = among(groups, is_borderline)
    return (
        with_bounds("flip_share", dims, share_interval(flipped, groups))
        | with_bounds("borderline_flip_share", dims, share_interval(flipped[is_borderline], borderline_groups))
        | with_bounds("mean_choice_shift", dims, mean_interval(shift, groups))
        | {"median_choice_shift": (dims, np.asarray(np.median(shift, 0)))}
    )


def _option_sets(run: xr.Dataset) -> list[frozenset[str]]:
    if "option_rank" not in run:
        return [frozenset()] * run.sizes["prompt"]
    labels = run["option"].values
    return [frozenset(labels[rank >= 0]) for rank in run["option_rank"].values]


def _paired(before: xr.Dataset, after: xr.Dataset) -> xr.Dataset:
    """`after` in the order of `before`, once they are known to ask the same questions."""
    for run in (before, after):
        require_one_sample(run)
    require_same_joins(before, after)
    after = after.isel(prompt=pairing_order(before, after, "runs"))
    differs = np.array(_option_sets(before)) != np.array(_option_sets(after))
    if ("option_words" in before) != ("option_words" in after):
        raise TrajectoryError("The options are sets of words in one run only. Trace the same options in both.")
    for name in ("choice_text", "option_words"):
        if name in before and name in after and not differs.any():
            texts = after[name].reindex(option=before["option"].values).fillna("").values
            differs = (before[name].fillna("").values != texts).any(1)
    differs |= before["answer"].values != after["answer"].values
    if len(ids := before["prompt"].values[differs]):
        raise TrajectoryError(f"These prompts have other options or answers in the two runs: {listing(ids)}.")
    return after


def _choice_margins(before: xr.Dataset, after: xr.Dataset) -> tuple[Array, Array]:
    """The lead of the first run's final choice, in each run. Without options only the first is stored."""
    top_token_lead = before["final_lead"].values.astype(float)
    unknown = np.full(before.sizes["prompt"], np.nan)
    if "score" not in before or "score" not in after:
        return top_token_lead, unknown
    leads = []
    for run in (before, after):
        index = {label: i for i, label in enumerate(run["option"].values)}
        score = run["score"].values[:, -1:]
        choice = np.array([index.get(label, 0) for label in before["option"].values[Contest.of(before).choice]])
        leads.append(Contest(score, run["option_rank"].values, choice).margin(score)[:, 0])
    return np.where(np.isnan(leads[0]), top_token_lead, leads[0]), leads[1]


@keeps_doubts
def compare(before: xr.Dataset, after: xr.Dataset, *, tail: int | None = None, floor: float = FLOOR) -> xr.Dataset:
    """Pair two runs by prompt id. They may differ in edits, template or model; every shift is after − before.

    For each prompt: `flipped` (the final choice changed), `choice_margin` (the earlier choice's lead),
    `borderline` (in the fifth nearest a flip), `choice_shift`, `correct_shift`, `final_shift`, its part beyond
    chance as `excess_shift`, both regimes and `commitment_shift`; and `margin_shift` by layer where the depths agree.
    Over prompts: their shares and means with paired intervals, `accuracy_shift`, and `regime_moves`. The
    `parting_layer` is the first at which the mean size of the shift exceeds half of its largest.
    ``attrs["differences"]`` says what differs. See `stability` for `tail` and `floor`.

    Without an answer, both margins follow the first run's choice. Plain texts give flips alone. If ``"vocabulary"``
    was kept they have margins too, and are refused where the top token changes, since each run follows its own.

    Two results of `score_texts` are paired by prompt too. Each score gives `NAME_shift`, the change of a prompt's mean
    over its samples, and `mean_NAME_shift` with its interval. `completion_before` and `completion_after` hold texts.

    Example:
        >>> change = tlt.compare(run, tlt.trace(model, prompts, edits=[tlt.SkipBlocks([1])]))
        >>> table = tlt.summary(change)
    """
    if getattr(before, "attrs", {}).get("kind") == COMPLETIONS.name:
        if (tail, floor) != (None, FLOOR):
            raise TrajectoryError("tail= and floor= apply to runs, and these are completions. Leave them out.")
        return compare_texts(before, after)
    before = require(before, "prediction")
    after = _paired(before, require(after, "prediction"))
    attrs = comparison_attrs(COMPARISON.name, before, after, TOLD, "prompt_hash")
    if all(differences(before.attrs, after.attrs, [name]) for name in ("edits", "tokenization")):
        warn(
            "The runs differ in their tokens as well as in their edits, so a shift is not the edits' alone. A "
            "dictionary may have set bos=. Give both runs the same."
        )
    if differences(before.attrs, after.attrs, ("competitor", "target", "normalize", "calibrate")):
        raise TrajectoryError(
            "The runs use different competitor rules, targets or normalisations. Give them the same with tlt.margins."
        )
    lead, later_lead = _choice_margins(before, after)
    by_prompt = {
        "flipped": predictions_of(before, after) != predictions_of(after, before),
        "choice_margin": lead,
        "choice_shift": later_lead - lead,
        "correct_shift": after["correct"].values.astype(float) - before["correct"].values,
    }
    coords = {"prompt": before["prompt"].values}
    if not any(np.isnan(run["margin"].values).any() for run in (before, after)):
        by_prompt |= _trajectory_shifts(before, after, tail, floor)
    if "margin_shift" in by_prompt:
        coords["layer"] = before["layer"].values
    variables: Variables = {name: (("prompt", "layer")[: values.ndim], values) for name, values in by_prompt.items()}
    result = with_variables(xr.Dataset(coords=coords, attrs=attrs), variables)
    have_options = all("score" in run and (run["option_rank"] >= 0).any("option").all() for run in (before, after))
    if "final_shift" in result and have_options:
        result = result.assign(_under_each_answer(before, after))
    return derived_from(before, result, comparison_statistics)


def _trajectory_shifts(before: xr.Dataset, after: xr.Dataset, tail: int | None, floor: float) -> dict[str, Array]:
    settled_before = stability(before, tail=tail, floor=floor)
    settled_after = stability(after, tail=tail, floor=floor)
    for run, settled in ((before, settled_before), (after, settled_after)):
        if inside := skipped_in_tail(run, settled.attrs["tail"]):
            warn(
                f"Block {listing(inside)} of the tail is skipped. The margin cannot move there, which makes "
                "trajectories look stable."
            )
    margin = before["margin"].values
    later = margin_of_same_target(before, after)
    if Record(before).rows == "tokens" and np.isnan(later).any():
        warn("The last token of a text has no next one to follow, so those rows are left out of the margin's shifts.")
        later = np.where(has_target(before)[:, None], later, np.nan)
    elif len(lost := before["prompt"].values[np.isnan(later).any(1)]):
        raise TrajectoryError(
            f"The top token of {len(lost)} plain text(s) changes ({listing(lost, 3)}), so the two margins follow "
            "different tokens. To follow one, trace Prompt(text, answer=token, join='') with the first run's "
            '`prediction` as the token. For the flips alone, trace without keep="vocabulary".'
        )
    shifts = {
        "final_shift": later[:, -1] - margin[:, -1],
        "regime_before": settled_before["regime"].values,
        "regime_after": settled_after["regime"].values,
    }
    if margin.shape == later.shape:
        layer_before = settled_before["commitment_layer"].values
        layer_after = settled_after["commitment_layer"].values
        shifts["commitment_shift"] = layer_after - layer_before
        shifts["margin_shift"] = later - margin
    return shifts


def _under_each_answer(before: xr.Dataset, after: xr.Dataset) -> dict[str, xr.DataArray]:
    """The final shift if each option were the answer, and all else from which its part beyond chance follows."""
    rank = before["option_rank"].values
    scores = [run["score"].reindex(option=before["option"]).values[:, -1:] for run in (before, after)]
    shifts = np.full(rank.shape, np.nan)
    for place in range(rank.max() + 1):
        answer = (rank == np.minimum(place, rank.max(1))[:, None]).argmax(1)
        earlier, later = (Contest(score, rank, answer, before.attrs["competitor"]).margin(score) for score in scores)
        shifts[np.arange(len(rank)), answer] = (later - earlier)[:, 0]
    kept = [name for name in ("answer", "followed", "option_rank", "choice_text", "choice_tokens") if name in before]
    return {name: before[name] for name in kept} | {"shift_if_answer": before["option_rank"].copy(data=shifts)}


def comparison_statistics(result: xr.Dataset) -> xr.Dataset:
    """Shares and means over the prompts of a comparison."""
    if keeps_its_statistics(result):
        return result
    is_borderline = borderline(result["choice_margin"].values)
    groups = groups_of(result)
    if "shift_if_answer" in result:
        by_option = result["shift_if_answer"].values
        excess = Chance.of(result).excess(lambda options: by_option[np.arange(len(options)), options])
        result = result.assign(excess_shift=("prompt", excess))
    result = result.drop_dims(["from_regime", "to_regime"], errors="ignore")
    variables = flip_statistics(result["flipped"].values, result["choice_shift"].values, is_borderline, (), groups)
    variables |= with_bounds("accuracy_shift", (), shift_of_share(result["correct_shift"].values, groups))
    for name in ("final_shift", "excess_shift", "commitment_shift", "margin_shift"):
        if name in result:
            dims = tuple(map(str, result[name].dims[1:]))
            variables |= with_bounds(f"mean_{name}", dims, mean_interval(result[name].values, groups))
    if "margin_shift" in result:
        distance = nanmean(np.abs(result["margin_shift"].values))
        apart = result["layer"].values[distance > max(PARTED * distance.max(), Record(result).noise, SMALLEST)]
        variables["parting_layer"] = ((), np.array(apart[0] if len(apart) else np.nan, float))
    if "regime_before" in result:
        earlier = result["regime_before"].values
        later = result["regime_after"].values
        names = objects(regime_names([*earlier, *later]))
        moves = (earlier == names[:, None]).astype(int) @ (later[:, None] == names)
        variables["regime_moves"] = (("from_regime", "to_regime"), moves)
        result = result.assign_coords(from_regime=names, to_regime=names)
    variables["borderline"] = (("prompt",), is_borderline)
    return with_variables(result, dict(sorted(variables.items())))


def margin_of_same_target(before: xr.Dataset, after: xr.Dataset) -> Array:
    """Without an answer each run follows its own choice; a shift must follow the earlier run's in both.

    It is NaN for a plain text whose top token changed, since a run keeps the margin of no other token.
    """
    margin: Array = after["margin"].values
    moved = ~has_target(before) & (before["prediction"].values != after["prediction"].values)
    if not moved.any():
        return margin
    margin = np.where(moved[:, None], np.nan, margin)
    if "score" not in after or Record(after).answers == "open":
        return margin
    moved &= (after["option_rank"].values >= 0).any(1)
    if moved.any():
        part = after[["score", "embedding_score", "option_rank"]].isel(prompt=moved)
        part = with_variables(part, {"answer": (("prompt",), before["prediction"].values[moved])})
        contest = Contest.of(part.assign_attrs(target=""))
        margin[moved] = contest.margin(part["score"].values)
    return margin


def _tell(change: xr.Dataset, account: Account) -> Iterator[str]:
    count = Count.of(group_numbers(change))
    yield f"{account.cite(change, 'flip_share', count, '.0%')} of the choices change, in {count}."
    unit = margin_unit(change)
    if unit != margin_unit(xr.Dataset(attrs=Record(change).after)):
        return
    if not np.isnan(change.get("mean_excess_shift_low", np.nan)):
        stands = bool(change["mean_excess_shift_low"] > SMALLEST or change["mean_excess_shift_high"] < -SMALLEST)
        excess = account.cite(change, "mean_excess_shift", count, "+.2f", is_clear=stands)
        verdict = "moves by" if stands else "does not clearly move:"
        yield f"Beyond chance, the final margin {verdict} {excess} {unit}."
    elif not np.isnan(change.get("mean_final_shift", np.nan)):
        shift = account.cite(change, "mean_final_shift", count, "+.2f")
        yield f"The final margin differs by {shift} {unit}, which is not tested against any baseline."
    if not np.isnan(change.get("parting_layer", np.nan)):
        yield f"As a whole, the margins part at layer {account.cite(change, 'parting_layer', count, 'g')}."


COMPARISON = Kind(
    "comparison",
    method=lambda change: f"Two runs are paired prompt by prompt. {how_compared(change)}",
    tell=_tell,
    details=(("prompt",), ("layer",), ("from_regime", "to_regime")),
    statistics=comparison_statistics,
    over={"layer": ("margin_shift",)},
)

"""Statistics of span effects: by role, and by the paper's effect-based labels."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Array, objects, with_variables
from ...stats.independence import group_numbers
from ...stats.intervals import mean_spread, nanmean
from ..reporting.finding import Account, Count, in_units
from .shifts import beyond, floor_of

LABELS = ("evidence", "distractor", "neutral")
CONTROL_DRAWS = 200
CAVEAT = (
    "The effect-based labels are assigned from the effects themselves, so they separate even pure noise and always "
    "beat their controls. Rely on the table by role."
)


def span_role(span: str, target: str, competitor: str, answered: bool = True) -> str:
    """What a span is, as known before it is removed."""
    roles = {
        f"option_{target}": "correct_option" if answered else "chosen_option",
        f"option_{competitor}": "competitor",
    }
    return roles.get(span, "other_option" if span.startswith("option_") else span)


def best_effect(result: xr.Dataset) -> str:
    """The centred effect where the result has it, which needs a margin as the metric."""
    return "centered_effect" if "centered_effect" in result else "effect"


def effect_labels(effect: Array, threshold: float) -> Array:
    """The paper's label of each effect."""
    index = np.select([effect >= threshold, effect <= -threshold], [0, 1], default=2)
    return objects(LABELS)[index]


def effect_table(effect: Array, label: Array, groups: Array, floor: float = 0) -> pd.DataFrame:
    """For each label the count, mean and median of effects, with an interval and a test over their groups."""
    rows = {}
    for name in dict.fromkeys(label):
        values = effect[label == name]
        mean, spread = mean_spread(values, groups[label == name])
        rows[name] = (len(values), *spread.around(mean), np.median(values), float(spread.p_value(beyond(mean, floor))))
    columns = ["n", "mean", "mean_low", "mean_high", "median", "p_value"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def _deleted_options(drop: Array, role: Array, groups: Array, floor: float) -> pd.DataFrame:
    """How far a deleted option's own score falls: if it is correct, if it is wrong, and their paired difference."""
    correct = nanmean(np.where(role == "correct_option", drop, np.nan), 1)
    wrong = nanmean(np.where(np.isin(role, ["competitor", "other_option"]), drop, np.nan), 1)
    wrong[np.isnan(correct)] = np.nan
    drops = np.stack([correct, wrong, correct - wrong], 1)
    mean, spread = mean_spread(drops, groups)
    table = pd.DataFrame(spread.around(mean).T, ["correct", "wrong", "difference"], ["drop", "drop_low", "drop_high"])
    return table.assign(p_value=spread.p_value(beyond(mean, floor)))


def label_controls(effect: Array, label: Array, seed: int = 0) -> pd.DataFrame:
    """The mean effect of evidence and its gap to distractors: observed, shuffled, and with random signs."""
    rng = np.random.default_rng(seed)

    def scores(values: Array) -> tuple[float, float]:
        evidence = float(nanmean(values[label == "evidence"]))
        distractor = float(nanmean(values[label == "distractor"]))
        return evidence, evidence - distractor

    rows = {
        "observed": scores(effect),
        "shuffled": np.mean([scores(rng.permutation(effect)) for _ in range(CONTROL_DRAWS)], 0),
        "sign_flipped": np.mean([scores(effect * rng.choice([-1, 1], len(effect))) for _ in range(CONTROL_DRAWS)], 0),
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=["evidence", "gap"])


def span_statistics(result: xr.Dataset) -> xr.Dataset:
    """Add the tables to a result with `effect` and `span_role` over (prompt, span)."""
    result = result.drop_dims(["role", "effect_based", "control", "deleted_option"], errors="ignore")
    defined = ~np.isnan(result["effect"].values)
    effect = result["effect"].values[defined]
    role = result["span_role"].values[defined]
    floor = floor_of(result)
    groups = group_numbers(result)
    of_spans = groups[np.nonzero(defined)[0]]
    tables = {"role": effect_table(effect, role, of_spans, floor)}
    if "centered_effect" in result:
        centered = effect_table(result["centered_effect"].values[defined], role, of_spans, floor)
        centered = centered.drop(columns="median")
        centered = centered.rename(columns=lambda name: name.replace("mean", "centered_mean"))
        tables["role"] = centered.join(tables["role"].drop(columns=["n", "p_value"]))
        deleted = _deleted_options(result["option_drop"].values, result["span_role"].values, groups, floor)
        if deleted["drop"].notna().any():
            tables["deleted_option"] = deleted
    if "threshold" in result.attrs:
        labels = np.full(defined.shape, "", object)
        labels[defined] = effect_labels(effect, result.attrs["threshold"])
        tables["effect_based"] = effect_table(effect, labels[defined], of_spans)[["n", "mean", "median"]]
        tables["control"] = label_controls(effect, labels[defined], result.attrs["seed"])
        result = with_variables(result, {"effect_based_label": (("prompt", "span"), labels)})
        result = result.assign_attrs(caveat=CAVEAT)
    for dim, table in tables.items():
        result = result.assign_coords({dim: objects(table.index)})
        note = {} if dim in ("role", "deleted_option") else {"caveat": CAVEAT}
        result = result.assign({f"{dim}_{name}": (dim, table[name].to_numpy(), note) for name in table})
    return result


def _caveat(result: xr.Dataset) -> str:
    caveats = [CAVEAT] if "threshold" in result.attrs else []
    if "centered_effect" not in result and result.attrs["metric"] == "margin":
        caveats.append("The competitor was picked from the scores before, so jitter alone shows in these effects.")
    elif (result["answer"].values == "").any():
        caveats.append(
            "Without an answer, the followed option was picked from the scores before, so jitter alone shows."
        )
    return " ".join(caveats)


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    """The three largest roles that pass Bonferroni's correction, or else the largest of all."""
    quantity = best_effect(result).replace("effect", "mean")
    by_size = result.isel(role=np.argsort(-np.abs(result[f"role_{quantity}"].values)))
    passes = by_size["role_p_value"].values < 0.05 / len(by_size["role"])
    correction = f"corrected for {len(passes):,} roles"
    groups = group_numbers(result)
    for place in np.flatnonzero(passes)[:3] if passes.any() else [0]:
        role = by_size["role"].values[place]
        row = {name: by_size[f"role_{name}"][place] for name in with_intervals([quantity])}
        count = Count.of(groups[np.nonzero(result["span_role"].values == role)[0]], "spans")
        effect = account.cite(row, quantity, count, subject=role, correction=correction, is_clear=bool(passes[place]))
        does = "supports" if effect.value > 0 else "works against"
        claim = f"“{role}” {does} the answer" if passes.any() else f"No role passes the test. The largest is “{role}”"
        yield f"{claim}, with an effect of {effect} over {count}{in_units(result)}."
    yield f"The tests are {correction}."


SPAN_EFFECTS = Kind(
    "span_effects",
    method="Each span, a named part of a prompt, is removed in turn, and those of one role are pooled. "
    "Its effect is the answer's lead with it, minus that without it. "
    "The centred effect takes the lead over the mean of the other options.",
    tell=_tell,
    rows=("role",),
    details=(("prompt", "span"), ("deleted_option",), ("effect_based",), ("control",)),
    variables=tuple(
        """shift effect span_role span_start span_end final_margin effect_based_label role effect_based control role_n
        role_mean role_mean_low role_mean_high role_median role_p_value effect_based_n effect_based_mean
        effect_based_median control_evidence control_gap centered_effect option_drop role_centered_mean
        role_centered_mean_low role_centered_mean_high deleted_option deleted_option_drop deleted_option_drop_low
        deleted_option_drop_high deleted_option_p_value""".split()
    ),
    statistics=span_statistics,
    caveat=_caveat,
    over={"span": ("shift", "effect", "span_role", "centered_effect", "option_drop")},
    evidence=("final_margin",),
    decided=("effect",),
)

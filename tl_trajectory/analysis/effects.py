"""Statistics of span effects: by role, and by the paper's effect-based labels."""

import numpy as np
import pandas as pd
import xarray as xr

from ..results.kind import Kind
from ..results.schema import Array, objects, with_variables
from .statistics import bootstrap, nanmean, ratio, sign_flip_test

THRESHOLD = 0.05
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


def effect_labels(effect: Array, threshold: float = THRESHOLD) -> Array:
    """The paper's label of each effect."""
    return objects(LABELS)[np.where(effect >= threshold, 0, np.where(effect <= -threshold, 1, 2))]


def effect_table(effect: Array, label: Array, prompt: Array, seed: int = 0) -> pd.DataFrame:
    """For each label the count, mean and median of effects, with an interval and a test over prompts."""
    rows = {}
    for name in dict.fromkeys(label):
        values, (owner, owners) = effect[label == name], pd.factorize(prompt[label == name])
        totals, counts = np.bincount(owner, values), np.bincount(owner)
        low, high = bootstrap([len(owners)], lambda drawn: ratio(drawn @ totals, drawn @ counts), seed)  # noqa: B023
        rows[name] = (len(values), values.mean(), low, high, np.median(values), sign_flip_test(totals, seed))
    columns = ["n", "mean", "mean_low", "mean_high", "median", "p_value"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def label_controls(effect: Array, label: Array, seed: int = 0) -> pd.DataFrame:
    """The mean effect of evidence and its gap to distractors: observed, shuffled, and with random signs."""
    rng = np.random.default_rng(seed)

    def scores(values: Array) -> tuple[float, float]:
        evidence, distractor = (float(nanmean(values[label == name])) for name in LABELS[:2])
        return evidence, evidence - distractor

    rows = {
        "observed": scores(effect),
        "shuffled": np.mean([scores(rng.permutation(effect)) for _ in range(CONTROL_DRAWS)], 0),
        "sign_flipped": np.mean([scores(effect * rng.choice([-1, 1], len(effect))) for _ in range(CONTROL_DRAWS)], 0),
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=["evidence", "gap"])


def span_statistics(result: xr.Dataset) -> xr.Dataset:
    """Add the tables to a result with `effect` and `span_role` over (prompt, span)."""
    result = result.drop_dims(["role", "effect_based", "control"], errors="ignore")
    defined, seed = ~np.isnan(result["effect"].values), result.attrs["seed"]
    effect, prompt = result["effect"].values[defined], np.nonzero(defined)[0]
    labels = np.full(defined.shape, "", object)
    labels[defined] = effect_labels(effect, result.attrs["threshold"])
    tables = {
        "role": effect_table(effect, result["span_role"].values[defined], prompt, seed),
        "effect_based": effect_table(effect, labels[defined], prompt, seed)[["n", "mean", "median"]],
        "control": label_controls(effect, labels[defined], seed),
    }
    result = with_variables(result, {"effect_based_label": (("prompt", "span"), labels)}).assign_attrs(caveat=CAVEAT)
    for dim, table in tables.items():
        result = result.assign_coords({dim: objects(table.index)})
        note = {} if dim == "role" else {"caveat": CAVEAT}
        result = result.assign({f"{dim}_{name}": (dim, table[name].to_numpy(), note) for name in table})
    return result


SPAN_EFFECTS = Kind(
    "span_effects",
    rows=("role",),
    details=(("prompt", "span"), ("effect_based",), ("control",)),
    figures=("span_effects",),
    variables=tuple(
        """effect span_role span_start span_end final_margin effect_based_label role effect_based control role_n
        role_mean role_mean_low role_mean_high role_median role_p_value effect_based_n effect_based_mean
        effect_based_median control_evidence control_gap""".split()
    ),
    statistics=span_statistics,
    over={"span": ("effect", "span_role")},
    evidence=("final_margin",),
    decided=("effect",),
)

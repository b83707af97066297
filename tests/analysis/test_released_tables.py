"""The second paper's figures, from its released tables."""

import numpy as np
import pandas as pd
import pytest

import tl_trajectory as tlt
from tl_trajectory.analysis.causal.span_effects import effect_labels, effect_table, label_controls, span_role
from tl_trajectory.analysis.decisions.regimes import regime_labels

LATE = range(20, 28)


@pytest.fixture(scope="module")
def read(data):
    return lambda name: pd.read_parquet(data / "shape_of_wisdom" / f"{name}.parquet")


@pytest.fixture(scope="module")
def runs(read):
    keys = ["model_id", "prompt_uid"]
    table = (
        read("tracing_scalars")
        .drop(columns="trajectory_type", errors="ignore")
        .merge(read("prompt_types")[[*keys, "trajectory_type"]], on=keys)
    )
    names = {"prompt_uid": "prompt", "layer_index": "layer", "delta": "margin", "s_attn": "attention", "s_mlp": "mlp"}
    return {model: tlt.from_table(rows.rename(columns=names)) for model, rows in table.groupby("model_id")}


def test_regimes(read):
    table = read("prompt_types")
    found = regime_labels(table.is_correct, table.late_flip_count, table.min_abs_delta_tail)
    assert (found == table.trajectory_type).all()
    assert pd.Series(found).value_counts().sort_index().tolist() == [1711, 1097, 3790, 2402]


@pytest.mark.parametrize(
    ("regime", "wanted"), [("stable_correct", [0.140, -0.220]), ("stable_wrong", [-0.160, -0.178])]
)
def test_mean_terms(runs, regime, wanted):
    terms = [
        tlt.decompose(run).sel(prompt=run.trajectory_type == regime).values[..., :2].reshape(-1, 2)
        for run in runs.values()
    ]
    np.testing.assert_allclose(np.concatenate(terms).mean(0), wanted, atol=0.0005)


@pytest.mark.parametrize(
    ("pairing", "component", "n_pairs", "shift", "positive"),
    [
        ("all", "attention", 135_000, 1.183, 0.530),
        ("all", "mlp", 135_000, 4.742, 0.780),
        ("first", "attention", 900, -0.310, 0.358),
        ("first", "mlp", 900, 5.748, 0.850),
        (None, "attention", 1800, 0.340, None),
        (None, "mlp", 1800, 0.309, None),
    ],
)
def test_replay(runs, pairing, component, n_pairs, shift, positive):
    found = []
    for run in runs.values():
        wrong, sources = (
            run.prompt[run.trajectory_type.isin(["stable_wrong", "unstable_wrong"])],
            run.prompt[run.trajectory_type == "stable_correct"],
        )
        pairs = {"targets": wrong, "sources": sources, "pairing": pairing} if pairing else {"targets": run.prompt}
        found.append(tlt.replay(run, component, LATE, **pairs))
    weights = [int(result.n_pairs) for result in found]
    assert sum(weights) == n_pairs
    assert np.average([r.mean_shift for r in found], weights=weights) == pytest.approx(shift, abs=0.0005)
    if positive:
        assert np.average([r.positive_share for r in found], weights=weights) == pytest.approx(positive, abs=0.0005)


@pytest.mark.parametrize(("family", "wanted"), [("Qwen", 0.93), ("Llama", 0.86), ("Mistral", 0.94)])
def test_held_out_regression(runs, family, wanted):
    (run,) = (run for name, run in runs.items() if family in name)
    assert np.mean([tlt.drift_regression(run, seed=seed).r2 for seed in range(5)]) == pytest.approx(wanted, abs=0.01)


def test_span_tables(read):
    table = read("span_labels")
    effect, prompt = table.effect_delta.to_numpy(), (table.model_id + table.prompt_uid).to_numpy()
    labels = effect_labels(effect, 0.05)
    found = effect_table(effect, labels, prompt).loc[["evidence", "distractor", "neutral"]]
    assert found.n.tolist() == [2156, 1965, 79]
    np.testing.assert_allclose(found["mean"], [2.918, -2.177, 0.001], atol=0.0005)
    controls = label_controls(effect, labels)
    np.testing.assert_allclose(
        [controls.evidence["shuffled"], controls.evidence["sign_flipped"], controls.gap["shuffled"]],
        [0.48, 0, 0],
        atol=0.02,
    )
    role = np.array(list(map(span_role, table.span_id, table.correct_key, table.competitor_key)))
    found = effect_table(effect, role, prompt).loc[
        ["correct_option", "competitor", "other_option", "question_stem"], "mean"
    ]
    np.testing.assert_allclose(found, [4.130, -2.322, -0.197, 1.276], atol=0.0005)


@pytest.mark.parametrize(("family", "label"), [("Qwen", "A"), ("Mistral", "C")])
def test_the_regimes_are_tied_to_a_letter(runs, family, label):
    (run,) = (run for name, run in runs.items() if family in name)
    with pytest.warns(tlt.TrajectoryWarning, match=f"tied to the answer's label.*stable_correct.*'{label}'"):
        tlt.summary(run)

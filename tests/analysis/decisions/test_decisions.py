from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from oracle import close
from scipy import stats
from scipy.special import logsumexp

import tl_trajectory as tlt
from tl_trajectory.analysis.decisions.regimes import default_tail


def table_of(*paths):
    rows = [
        (f"p{i}", layer, m, 0.1 * i + layer, -0.2 * i) for i, path in enumerate(paths) for layer, m in enumerate(path)
    ]
    return pd.DataFrame(rows, columns=["prompt", "layer", "margin", "attention", "mlp"])


def test_regimes_flips_and_commitment():
    paths = [[-1, 1, 1, 1], [1, 1, -0.3, -2], [1, 1, -1, 1], [-1, -1, -0.1, -1], [1, 0, 1, 0.2], [1, 0, -1, 0]]
    run = tlt.from_table(table_of(*paths))
    found = tlt.stability(run, tail=2)
    assert list(found.regime) == ["stable_correct", "stable_wrong", *["unstable_correct", "unstable_wrong"] * 2]
    assert list(found.flips) == [1, 1, 2, 0, 0, 1]
    np.testing.assert_equal(found.commitment_layer.values, [1, 2, 3, 3, np.nan, np.nan])
    assert tlt.regime_sensitivity(run, tails=[2], floors=[0.05]).values.tolist() == [[2, 2, 1, 1]]
    assert [default_tail(n) for n in (1, 4, 12, 24, 28, 80)] == [1, 2, 3, 7, 8, 8]
    with pytest.warns(tlt.TrajectoryWarning, match="stable_correct has 1"):
        assert tlt.balanced_subset(run, 2).sizes["prompt"] == 6
    with pytest.raises(tlt.TrajectoryError, match="tail=5"):
        tlt.regimes(run, tail=5)


@pytest.mark.parametrize("rule", ["final", "soft"])
def test_other_competitor_rules(run, rule):
    other, score, answer = tlt.margins(run, rule), run.score.values[0].astype(float), "ABCD".index(run.answer.values[0])
    rest = np.delete(score, answer, 1)
    close(other.margin[0], score[:, answer] - (rest[:, rest[-1].argmax()] if rule == "final" else logsumexp(rest, 1)))
    terms = tlt.decompose(other, "step")
    close(terms.sum("component"), other.drift)
    assert (terms.sel(component="switch") == 0).all() and tlt.drift_regression(other).r2 == pytest.approx(1)
    assert tlt.drift_regression(run).r2 < 0.999


def test_replay_equals_the_table_of_pairs(run):
    ids, total = run.prompt.values, tlt.decompose(run).sel(component="mlp", layer=[1, 3]).sum("layer").values
    found, shifts = tlt.replay(run, "mlp", [1, -1], targets=ids[:25], sources=ids[20:]), total[20:] - total[:25, None]
    close([found.n_pairs, found.mean_shift, found.positive_share], [500, shifts.mean(), (shifts > 0).mean()], 1e-9)
    close((found.replayed_margin - found.margin)[[0, -1]], [0, shifts.mean()])
    error = np.hypot(stats.sem(total[:25]), stats.sem(total[20:]))  # prompts are the unit, not the 500 pairs
    assert found.mean_shift_high - found.mean_shift_low == pytest.approx(3.92 * error, rel=0.15)
    close(tlt.replay(run, "mlp", [1, 3], targets=ids).mean_shift, -total.mean())
    for arguments, message in (
        ({"sources": []}, "no source"),
        ({"sources": ["x"]}, "not in the run"),
        ({"pairing": "x"}, "not known"),
    ):
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.replay(run, "mlp", [1], targets=ids, **arguments)


def test_from_table_checks_its_input():
    table = table_of([1, 2], [3, 4])
    run = tlt.from_table(table.iloc[::-1].assign(kind=list("bbaa"), note=range(4)))
    assert list(run.prompt) == ["p1", "p0"] and run.margin.values.tolist() == [[3, 4], [1, 2]]
    assert run.kind.dims == ("prompt",) and run.note.dims == ("prompt", "layer") and run.drift[:, 0].isnull().all()
    for bad in (
        table.drop(columns="mlp"),
        table[1:],
        pd.concat([table, table]),
        table.assign(margin=np.nan),
        table.assign(layer=1),
    ):
        with pytest.raises(tlt.TrajectoryError):
            tlt.from_table(bad)


def test_compare_pairs_by_id(model, load, prompts, run):
    after = tlt.trace(model, prompts[::-1], edits=tlt.SkipBlocks([3]))
    with pytest.warns(tlt.TrajectoryWarning, match="look stable"):
        found = tlt.compare(run, after)
    close(found.margin_shift, after.margin.values[::-1] - run.margin.values)
    assert found.flip_share == np.mean(after.prediction.values[::-1] != run.prediction.values) > 0
    assert (found.flipped == (found.choice_shift + abs(np.diff(np.sort(run.score[:, -1])[:, -2:]))[:, 0] < 0)).all()
    assert found.regime_moves.sum() == 40 and "SkipBlocks" in found.attrs["differences"]
    width = found.mean_final_shift_high - found.mean_final_shift_low
    assert width == pytest.approx(3.92 * stats.sem(found.final_shift.values), rel=0.15)
    across = tlt.compare(run, tlt.trace(load("t5"), prompts, stack="encoder"))
    assert "margin_shift" not in across and "model:" in across.attrs["differences"]
    with pytest.raises(tlt.TrajectoryError, match="different prompts"):
        tlt.compare(run, after.isel(prompt=slice(1, None)))
    with pytest.raises(tlt.TrajectoryError, match="other options or answers"):
        tlt.compare(run, tlt.trace(model, [replace(p, answer="A") for p in prompts]))


def test_runs_part_where_they_split_and_not_where_they_jitter(run):
    shift = np.random.default_rng(0).normal(0, 1.5, run.margin.shape) + 7 * (run.layer.values >= 2)
    assert tlt.compare(run, run.assign(margin=run.margin + shift)).parting_layer == 2
    assert tlt.compare(run, run).parting_layer.isnull()


def test_compare_without_answers_follows_the_first_choice(model, prompts):
    bare = [replace(prompt, answer=None) for prompt in prompts]
    found = tlt.compare(tlt.trace(model, bare), tlt.trace(model, bare, edits=tlt.SkipBlocks([0])))
    assert found.flipped.any()
    close(found.final_shift, found.choice_shift)


def test_summary(run):
    with pytest.warns(tlt.TrajectoryWarning) as caught:
        table = tlt.summary(run, by="subject")
    assert any("of the probability" in str(w.message) for w in caught) and any(
        "above chance" in str(w.message) for w in caught
    )
    row, part = table.xs("physics", level="group").iloc[0], run.sel(prompt=run.subject == "physics")
    assert row.accuracy == part.correct.mean() and row.unstable_wrong == (tlt.regimes(part) == "unstable_wrong").sum()
    assert row.accuracy_high == pytest.approx(
        stats.binomtest(int(part.correct.sum()), 10).proportion_ci(method="wilson").high
    )
    with pytest.warns(tlt.TrajectoryWarning, match="100% of predictions are 'A'"):
        assert len(tlt.summary([run, run.assign(prediction=("prompt", ["A"] * 40))])) == 2
    is_final_answer = (run.option == run.answer) & (run.layer == run.layer[-1])
    good = tlt.margins(run.assign(score=run.score + 100 * is_final_answer))
    good = good.assign(prediction=run.answer, correct=run.answer != "", option_mass=run.option_mass * 0 + 0.9)
    (note,) = tlt.summary(good).attrs["warnings"]  # the earlier layers still favour one label
    assert "tied to the answer's label" in note
    assert tlt.summary(good.sel(prompt=good.answer == "A").isel(prompt=slice(9))).attrs["warnings"] == []


def test_a_selection_of_options_is_refused(run):
    part = run.sel(prompt=run.answer == "A", option=["A", "B"])
    with pytest.raises(tlt.TrajectoryError, match="Select prompts, not options"):
        tlt.decompose(part)


@pytest.mark.parametrize("value", [None, "0.3", np.nan])
def test_a_floor_or_a_share_that_is_no_number_is_refused(run, value):
    with pytest.raises(tlt.TrajectoryError, match="floor=.* must be a finite number"):
        tlt.stability(run, floor=value)
    with pytest.raises(tlt.TrajectoryError, match="test_share=.* must be a finite number"):
        tlt.drift_regression(run, test_share=value)

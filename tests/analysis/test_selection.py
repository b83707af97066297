"""A selection is a result, and joined results are right or refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracle import close

import tl_trajectory as tlt

RELEASED = sorted((Path(__file__).parents[1] / "fixtures" / "release_1" / "results").iterdir())
STEER = tlt.Hook("blocks.1.hook_resid_post", lambda x, hook: x + 1, position="decision")
MAKERS = {
    "run": tlt.trace,
    "skip_sweep": lambda model, some: tlt.skip_sweep(model, some, 2),
    "span_effects": tlt.span_effects,
    "order_control": tlt.order_control,
    "substitution_sweep": lambda model, some: tlt.substitution_sweep(
        model, "mlp", [2], targets=some, sources=tlt.sample_prompts(first=3)
    ),
    "comparison": lambda model, some: tlt.compare(tlt.trace(model, some), tlt.trace(model, some, edits=STEER)),
    "stability": lambda model, some: tlt.stability(tlt.trace(model, some)),
    "regimes": lambda model, some: tlt.regimes(tlt.trace(model, some)),
    "early_exit": lambda model, some: tlt.early_exit(tlt.trace(model, some)),
    "terms": lambda model, some: tlt.decompose(tlt.trace(model, some)),
}


def same_table(found, wanted):
    pd.testing.assert_frame_equal(found, wanted, atol=1e-4, check_dtype=False, check_index_type=False, check_like=True)


def join(*results):
    return xr.concat(results, "prompt", data_vars="all", join="outer")


@pytest.mark.parametrize("kind", MAKERS)
def test_statistics_are_those_of_the_prompts_that_are_held(model, questions, kind):
    """The judge is the same experiment, run on those prompts alone."""
    whole, first, second = (MAKERS[kind](model, some) for some in (questions, questions[::2], questions[1::2]))
    same_table(tlt.summary(whole.isel(prompt=[0, 2, 4])), tlt.summary(first))
    same_table(tlt.summary(whole.sel(prompt="q3")), tlt.summary(MAKERS[kind](model, questions[3:4])))
    same_table(tlt.summary(join(first, second)), tlt.summary(whole.isel(prompt=[0, 2, 4, 1, 3, 5])))
    by = tlt.trace(model, questions).kind if isinstance(whole, xr.DataArray) else "kind"
    same_table(tlt.summary(whole, by=by).xs("b", level="group"), tlt.summary(second))
    assert len(tlt.summary([first, second])) == len(tlt.summary(first)) + len(tlt.summary(second))
    with pytest.raises(tlt.TrajectoryError, match="ids repeat: q0, q2, q4"):
        tlt.summary(join(first, first))


def test_figures_follow_a_selection(model, questions):
    sweep = tlt.skip_sweep(model, questions, 1)
    flipped = sweep.isel(prompt=sweep.flipped.values[:, 0])
    assert 0 < flipped.sizes["prompt"] < 6
    assert tlt.plot.skip_sweep(flipped).lines[0].get_ydata()[0] == 100


@pytest.mark.parametrize(
    ("kind", "chosen"),
    [
        ("skip_sweep", {"window": 1}),
        ("span_effects", {"span": "question"}),
        ("span_effects", {"role": "question"}),
        ("substitution_sweep", {"pairs": "all"}),
        ("terms", {"layer": 2}),
    ],
)
def test_selecting_one_label_gives_its_rows(model, questions, kind, chosen):
    whole = MAKERS[kind](model, questions)
    (label,) = chosen.values()
    tables = tlt.summary(whole.sel(chosen)), tlt.summary(whole).loc[[label]]
    same_table(*(table.filter(regex="^(?!flip_rank)") for table in tables))  # a rank is among the windows that are held


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_summary_takes_every_result(path):
    table = tlt.summary(tlt.load(path))
    assert table.select_dtypes("number").notna().any(axis=None)


def test_what_cannot_follow_a_selection_says_so(run):
    with pytest.raises(tlt.TrajectoryError, match="Aggregate the selected run"):
        tlt.summary(tlt.aggregate(run).isel(prompt=[0, 1]))
    with pytest.raises(tlt.TrajectoryError, match="already pooled"):
        tlt.summary(tlt.aggregate(run), by="subject")
    with pytest.raises(tlt.TrajectoryError, match="compare them again"):
        tlt.summary(tlt.load(RELEASED[0].with_name("comparison.nc")).isel(prompt=[0, 1]))
    geometry = tlt.aggregate(run, by="subject")
    same_table(tlt.summary(geometry.sel(group="physics")), tlt.summary(geometry).loc[["physics"]])


@pytest.mark.parametrize("edit", [STEER, tlt.SkipBlocks([1])])
def test_runs_with_different_edits_are_right_or_refused(model, questions, edit):
    clean, edited = tlt.trace(model, questions[:3]), tlt.trace(model, questions[3:], edits=edit)
    both = join(clean, edited)
    for method in ("step", "direct"):
        wanted = join(tlt.decompose(clean, method), tlt.decompose(edited, method)).fillna(0)
        close(tlt.decompose(both, method).sel(component=wanted.component), wanted)
    for pooling in (tlt.summary, tlt.aggregate, tlt.report, tlt.drift_regression, lambda run: tlt.compare(run, run)):
        with pytest.raises(tlt.TrajectoryError, match="different models, edits or settings"):
            pooling(both)
    accuracies = sorted(float(run.correct.mean()) for run in (clean, edited))
    assert sorted(tlt.summary(both, by="setup_hash").accuracy) == accuracies
    assert tlt.summary(both.drop_vars("setup_hash")).n.item() == 6


def test_runs_with_different_options_join(model, questions):
    words = tlt.Prompt("Is it?", ["yes", "no"], "no", id="words")
    both, wanted = join(tlt.trace(model, questions), tlt.trace(model, words)), tlt.trace(model, [*questions, words])
    close(tlt.margins(both, "soft").margin, tlt.margins(wanted, "soft").margin)
    close(tlt.decompose(both), tlt.decompose(wanted))


def test_selections_of_options_and_axes_are_refused(run):
    for analysis in (tlt.summary, tlt.margins, tlt.decompose, tlt.regimes):
        for options in (["A", "B", "C"], ["B", "C", "D"], "A"):
            with pytest.raises(tlt.TrajectoryError, match="Select prompts, not options"):
                analysis(run.sel(option=options))
    close(tlt.margins(run.sel(option=list("DCBA"))).margin, run.margin)
    for axes in (np.arange(8), 0):
        with pytest.raises(tlt.TrajectoryError, match="lacks some of its 'axis'"):
            tlt.aggregate(run.isel(axis=axes))

"""A selection is a result, and joined results are right or refused."""

from pathlib import Path

import frozen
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
    "patch_sweep": lambda model, some: tlt.patch_sweep(model, some, "mlp", sources="zeros", over=None),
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
    is_even = whole.prompt.isin(["q0", "q2", "q4"])
    same_table(tlt.summary(whole.where(is_even)), tlt.summary(first))
    same_table(tlt.summary(whole.where(is_even, drop=True)), tlt.summary(first))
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


def zeros(model, some, **options):
    return tlt.patch_sweep(model, some, "mlp", **{"sources": "zeros", "over": None, "align": "end", **options})


SETTINGS = {
    "sources: zeros against mean": (zeros, {"sources": "mean"}),
    "align: end against spans": (zeros, {"align": "spans"}),
    '"chat": false.* against .*"chat": true': (tlt.trace, {"chat": True}),
    '"position": null.* against .*"position": 3': (tlt.trace, {"position": 3}),
    '"bos": null.* against .*"bos": false': (tlt.order_control, {"bos": False}),
    "given_option_tokens": (tlt.trace, {"option_tokens": {"A": 9}}),
    "metric: margin against kl": (tlt.span_effects, {"metric": "kl"}),
    "lens: norm against raw": (lambda *args, **options: tlt.decompose(tlt.trace(*args, **options)), {"lens": "raw"}),
    "tail: 2 against 3": (lambda *args, **options: tlt.stability(tlt.trace(*args), **options), {"tail": 3}),
    "floor": (lambda *args, **options: tlt.regimes(tlt.trace(*args), **options), {"floor": 1}),
}


@pytest.mark.parametrize("named", SETTINGS)
def test_joined_results_of_any_other_setting_are_refused_by_name(model, questions, named):
    make, other = SETTINGS[named]
    first = make(model, questions[::3])
    assert len(tlt.summary(join(first, make(model, questions[1::3]))))
    with pytest.raises(tlt.TrajectoryError, match=named):
        tlt.summary(join(first, make(model, questions[1::3], **other)))


def test_what_is_derived_from_joined_runs_keeps_them_apart(model, questions):
    both = join(tlt.trace(model, questions[:3]), tlt.trace(model, questions[3:], chat=True))
    for derived in (tlt.margins(both, "soft"), tlt.stability(both), tlt.regimes(both), tlt.decompose(both)):
        with pytest.raises(tlt.TrajectoryError, match="different models, edits or settings"):
            tlt.summary(derived)
    assert "attributes miss" in " ".join(tlt.summary(both.isel(prompt=[3, 4])).attrs["warnings"])
    assert "attributes miss" not in " ".join(
        tlt.summary(both.isel(prompt=[0, 1]).assign_attrs(note="x")).attrs["warnings"]
    )


@pytest.mark.parametrize("release", ["release_1", "release_2"])
def test_released_runs_join_by_their_settings(release, tmp_path):
    stored = RELEASED[0].parents[2] / release / "results"
    plain, chat = (tlt.load(stored / f"{name}.nc") for name in ("run", "chat_run"))
    today = tlt.trace(frozen.load("llama", tmp_path), frozen.QUESTIONS[4:6], keep=("states", "vocabulary"))
    table = tlt.summary(join(plain, today))
    assert table.n.item() == 6 and "attributes miss" not in " ".join(table.attrs["warnings"])
    with pytest.raises(tlt.TrajectoryError, match='"chat": true'):
        tlt.summary(join(plain.isel(prompt=[0, 1]), chat.isel(prompt=[2, 3])))

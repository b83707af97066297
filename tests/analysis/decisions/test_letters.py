"""A preference for a letter is noticed, and can be removed."""

import numpy as np
import pandas as pd
import populations
import pytest
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.decisions.ties import tie_strength, tie_warning


@pytest.fixture(scope="module")
def balanced():
    return populations.run(populations.noise_of("Gaussian"), 600)


def preferring_a(run):
    names = ("score", "stage_score", "embedding_score")
    return tlt.margins(run.assign({name: run[name] + 3 * (run.option == "A") for name in names}))


def test_the_warning_fires_only_where_regimes_go_with_the_label(balanced):
    table = tlt.summary(balanced)
    assert table.attrs["warnings"] == [] and table.label_tie.item() < 0.1
    biased = preferring_a(balanced)
    with pytest.warns(tlt.TrajectoryWarning, match="tied to the answer's label.*stable_correct.*'A'"):
        table = tlt.summary(biased)
    wanted = ((tlt.regimes(biased) == "stable_correct") & (biased.answer == "A")).sum()
    assert table.attrs["regime_by_label"]["simulated"]["stable_correct"]["A"] == wanted


def test_calibration_removes_a_prior_and_a_scale(balanced):
    biased = preferring_a(balanced)
    calibrated = tlt.margins(biased.assign(score=biased.score * (1 + biased.layer)), calibrate=True)
    centered = balanced.score - balanced.score.mean("option")
    centered = centered - centered.mean("prompt")
    close(calibrated.score, centered / centered.std(["prompt", "option"]))
    assert tlt.summary(calibrated).attrs["warnings"] == []
    assert (calibrated.correct == (calibrated.margin[:, -1] > 0)).all()
    close(tlt.decompose(calibrated, "net"), tlt.decompose(tlt.margins(balanced, calibrate=True), "net"))
    with pytest.raises(tlt.TrajectoryError, match="fewer than 4 prompts"):
        tlt.margins(balanced.isel(prompt=[0, 1]), calibrate=True)


def test_embeddings_that_all_prompts_share_calibrate_to_zero(run):
    assert (tlt.margins(run, calibrate=True).embedding_score == 0).all()


def test_the_summary_shows_how_far_the_counts_move(balanced):
    counts = [(tlt.regimes(balanced, tail=t, floor=f) == "stable_correct").sum() for t in (1, 2, 3) for f in (0.1, 1)]
    table = tlt.summary(balanced).iloc[0]
    assert (table.stable_correct_fewest, table.stable_correct_most) == (min(counts), max(counts))


def test_the_run_averaged_over_rotations(model, tmp_path):
    texts, template = ["yes", "no", "both"], tlt.Template("")
    rotations = [tlt.Prompt.multiple_choice("What?", texts[-r:] + texts[:-r], r, template=template) for r in range(3)]
    two = tlt.Prompt.multiple_choice("Why?", ["a", "b"], 0, meta={"kind": "short"})
    averaged = tlt.margins(tlt.order_control(model, [rotations[0], two]))
    each = tlt.trace(model, rotations)
    for name in ("score", "stage_score"):
        close(averaged[name][0], np.mean([np.roll(each[name][r], -r, -1) for r in range(3)], 0))
    assert averaged.score[1, :, 2].isnull().all() and tlt.summary(averaged).n.item() == 2
    assert tlt.load(tlt.save(averaged, tmp_path / "run.nc")).identical(averaged)
    assert "What?" in tlt.report(averaged).html and tlt.compare(averaged, averaged).flip_share == 0


def test_a_regime_of_one_prompt_is_no_tie():
    counts = pd.DataFrame([[40] * 4 + [2], [0] * 4 + [1]], ["stable_correct", "unstable_wrong"], list("ABCDE"))
    counts = counts.rename_axis(columns="label")
    assert tie_strength(counts)[1] < 0.01 and tie_warning(counts) == []
    counts.loc["unstable_wrong", "E"] = 6
    assert "6 of 6 unstable_wrong" in tie_warning(counts)[0]

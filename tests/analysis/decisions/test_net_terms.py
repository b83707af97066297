"""Net terms find nothing in noise, and equal literal calculations."""

from pathlib import Path

import numpy as np
import populations
import pytest
from oracle import close, margin, oracle_of

import tl_trajectory as tlt


def test_on_stationary_noise_the_net_terms_are_zero_and_the_step_terms_are_not():
    run = populations.run(populations.noise_of("Gaussian"), 2000, signal=0)
    parts = run.prompt.copy(data=np.arange(2000) // 40)
    net = tlt.summary(tlt.decompose(run), by=parts)
    assert ((net.mean_term_low < 0) & (net.mean_term_high > 0)).mean() > 0.93
    assert abs(net.mean_term.groupby("component").mean()).max() < 0.05  # four standard errors
    step = tlt.summary(tlt.decompose(run, "step"))
    assert (step.xs("mlp", level="component").mean_term_high < -0.3).all() and "biased" in step.attrs["caveats"][0]
    late = {"layers": [3, 4, 5], "targets": run.prompt}
    assert tlt.replay(run, "mlp", **late, method="step").mean_shift_low > 1
    assert tlt.replay(run, "mlp", **late).mean_shift_high < 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "t5"])
def test_net_written_and_rescaling_terms(load, folder, questions, family):
    oracle, prompt = oracle_of(folder(family), None), questions[0]
    run = tlt.trace(load(family), questions)
    net, written = (tlt.decompose(run, method)[0] for method in ("net", "written"))
    seen = oracle.run(prompt.text)

    def scale(stream):
        centered = stream - stream.mean(-1, keepdim=True) * (family == "gpt2")
        return centered.square().mean(-1, keepdim=True).sqrt().numpy()

    def lead(stream, at_the_scale_of):
        constant = oracle.logits(0 * stream, cap=False)
        logits = constant + (oracle.logits(stream, cap=False) - constant) * scale(stream) / scale(at_the_scale_of)
        logits = oracle.cap * np.tanh(logits / oracle.cap) if oracle.cap else logits
        return margin(oracle.option_scores(logits, prompt), 0)

    before = seen["input"]
    assert list(net.component) == list(oracle.parts)
    for part in oracle.parts:
        after = before + seen[part]
        close(net.sel(component=part), lead(after, after) - lead(before, before))
        close(written.sel(component=part), lead(after, after) - lead(before, after), 1e-3)
        close(written.sel(component=f"{part}_rescale"), lead(before, after) - lead(before, before), 1e-3)
        before = after


def test_a_stored_run_of_the_first_release_has_net_terms():
    run = tlt.load(Path(__file__).parents[2] / "fixtures" / "release_1" / "results" / "run.nc").isel(prompt=[0])
    after_attention = margin(run.stage_score.values[0, :, 0], 0)
    close(tlt.decompose(run, "net").sel(component="mlp")[0], run.margin[0] - after_attention)
    with pytest.raises(tlt.TrajectoryError, match="trace again"):
        tlt.decompose(run, "written")


def test_what_was_measured_along_another_margin_is_refused(run):
    for method in ("direct", "written"):
        with pytest.raises(tlt.TrajectoryError, match="as it was traced"):
            tlt.decompose(tlt.margins(run, target="B"), method)


def test_heads_are_ranked(model, prompts):
    run = tlt.trace(model, prompts, keep="heads")
    table = tlt.summary(tlt.decompose(run, "heads"))
    sizes = abs(run.head_direct_term.mean("prompt")).to_series()
    assert table.index[0] == sizes.idxmax() and (table.rank_low <= table["rank"]).all()


def test_figures_leave_out_or_mark_the_first_layer(run):
    assert tlt.plot.contributions(tlt.decompose(run, "net")).lines[0].get_xdata().tolist() == [1, 2, 3]
    assert "biased" in tlt.plot.contributions(tlt.decompose(run, "step")).get_legend().get_title().get_text()

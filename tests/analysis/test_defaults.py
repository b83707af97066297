"""The obvious call gives the best estimate, and the papers' own are there by name."""

import warnings

import numpy as np
import populations
import pytest
import xarray as xr
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.reporting.summary import tables


@pytest.fixture(scope="module")
def turning():
    """Only the updates of blocks 2 and 3 are at an angle, of 60°. Block 5's is short, so that noise dominates it."""
    rng = np.random.default_rng(0)
    run = populations.run(populations.noise_of("Gaussian"), 30)
    n_prompts, n_layers, _ = run.state.shape
    n_axes = 2000
    updates = rng.normal(size=(n_prompts, n_layers, n_axes))
    updates[:, :3, 0] += 100
    updates[:, 3:5, :2] += [50, 50 * 3**0.5]
    updates[:, 5:, :2] += [1.2, 1.2 * 3**0.5]
    states = (("prompt", "layer", "axis"), updates.cumsum(1))
    return run.drop_dims("axis").assign(state=states).assign_attrs(sizes="{}")


def test_windows_follow_the_true_rotation(turning):
    assert np.flatnonzero(tlt.aggregate(turning, width=1).fragile).tolist() == [3]
    assert np.flatnonzero(tlt.aggregate(turning, width=1, corrected=False).fragile).tolist() == [5]


@pytest.mark.parametrize(("corrected", "prefix", "fragile"), [(None, "corrected_", 3), (False, "", 5)])
def test_figures_of_a_geometry(turning, corrected, prefix, fragile):
    geometry = tlt.aggregate(turning, width=1)
    close(tlt.plot.coherence(geometry, corrected=corrected).lines[0].get_ydata(), geometry[f"{prefix}coherence"][0])
    line, markers, *_ = tlt.plot.rotation(geometry, corrected=corrected).lines
    close(line.get_ydata(), geometry[f"{prefix}rotation"][0])
    assert markers.get_xdata().tolist() == [fragile]
    (image,) = np.ravel(tlt.plot.span_map(geometry, corrected=corrected))[0].images
    close(image.get_array().filled(np.nan), geometry[f"{prefix}span_cosine"][0])


def test_one_prompt_has_its_own_rotation(turning):
    geometry = tlt.aggregate(turning.isel(prompt=[0]), width=1)
    assert geometry.fragile.any() and tlt.plot.rotation(geometry).get_ylabel() == "Rotation (degrees)"


@pytest.mark.parametrize("corrected", [True, False])
def test_a_sweep_relates_flips_to_that_rotation(model, prompts, run, corrected):
    sweep = tlt.skip_sweep(model, prompts[:2], 1, run=run, **({} if corrected else {"corrected": False}))
    close(sweep.window_rotation, tlt.aggregate(run)["corrected_rotation" if corrected else "rotation"][0])


def test_span_effects_are_centred_and_labelled_on_request(model, questions, tmp_path):
    effects = tlt.span_effects(model, questions, out=tmp_path)
    means = tlt.plot.span_effects(effects).containers[0][0].get_xdata()
    close(means, np.sort(effects.role_centered_mean))
    close(tlt.plot.span_effects(effects, centered=False).containers[0][0].get_xdata(), np.sort(effects.role_mean))
    assert list(tlt.summary(effects).columns[:2]) == ["n", "centered_mean"]
    assert not {"effect_based", "control"} & set(tables(effects))
    labelled = tlt.span_effects(model, questions, threshold=0.05, out=tmp_path)
    assert labelled.effect_based_n.sel(effect_based="evidence") == (effects.effect >= 0.05).sum()
    assert "pure noise" in repr(tlt.summary(labelled))


def test_heads_show_their_direct_attribution(model, questions):
    run = tlt.trace(model, questions, keep="heads")
    ax = tlt.plot.heads(run)
    ranked = tlt.summary(tlt.decompose(run, "heads")).mean_term.unstack()
    close(ax.images[0].get_array(), ranked.to_numpy())
    assert "direct attribution" in ax.images[0].colorbar.ax.get_ylabel()
    assert "local term" in tlt.plot.heads(run, span="question").images[0].colorbar.ax.get_ylabel()
    assert list(tables(run)["heads"]) == ["mean_local_term"]
    with pytest.raises(tlt.TrajectoryError, match="as it was traced"):
        tlt.plot.heads(tlt.margins(run, target="A"))


def test_the_replay_of_a_sweep_has_net_terms(model, prompts, run):
    targets, sources = prompts[:6], prompts[6:9]
    ids = {"targets": run.prompt[:6], "sources": run.prompt[6:9]}
    shifts = {}
    for method in ({}, {"method": "step"}):
        sweep = tlt.substitution_sweep(model, "mlp", [1, 2, 3], targets=targets, sources=sources, **method)
        terms = tlt.decompose(run, **method).sel(component="mlp", layer=[1, 2, 3]).sum("layer").values
        close(sweep.replay_shift, terms[None, 6:9] - terms[:6, None])
        close(tlt.replay(run, "mlp", [1, 2, 3], **ids, **method).mean_shift, sweep.replay_shift.mean())
        shifts[sweep.attrs["method"]] = sweep.replay_shift
    assert abs(shifts["net"] - shifts["step"]).max() > 0.01


@pytest.fixture(scope="module")
def uneven_map(model):
    """Twelve prompts with a clear gap. Only the first has the last position, and a huge shift there."""
    sweep = tlt.patch_sweep(
        model, [tlt.Prompt(f"It is {i:02}", list("AB"), "A") for i in range(12)], "mlp", sources="zeros"
    )
    shift = np.random.default_rng(0).normal(1, 0.1, sweep["shift"].shape)
    shift[:, 0, 0] += 3
    shift[2:, :, -1] = np.nan
    shift[0, :, -1] = 50
    gaps = np.r_[-1, 1, np.full(10, 6)]
    return sweep.assign(shift=sweep["shift"].copy(data=shift), source_margin=sweep.final_margin + gaps)


def test_thin_columns_are_marked_and_raise_no_false_doubt(uneven_map):
    assert not tlt.summary(uneven_map).attrs["warnings"]
    ax = tlt.plot.patch_map(uneven_map, "mean_shift")
    assert ax.images[0].get_clim()[1] < 5 and ax.get_xticklabels()[-1].get_text().endswith("(n=2)")
    assert [patch.get_hatch() for patch in ax.patches] == ["////"]


def test_a_clear_winner_has_a_narrow_rank(model):
    prompts = [tlt.Prompt(f"It is {i:02}", list("AB"), "A") for i in range(16)]
    sweep = tlt.patch_sweep(model, prompts, "attention", sources="zeros", over="head")
    rng = np.random.default_rng(0)
    shift = xr.DataArray(rng.normal(0, 0.2, (16, 12, 12)), dims=sweep["shift"].dims)
    shift[:, 9, 9] = rng.lognormal(1, 0.5, 16)
    sweep = sweep.drop_dims(["layer", "head"]).assign(shift=shift).assign_coords(layer=range(12), head=range(12))
    winner = tlt.summary(sweep).iloc[0]
    assert (winner.name, winner.rank_low, winner.rank_high) == ((9, 9), 1, 1)


def test_plain_texts_follow_one_token_or_are_refused(model):
    texts = ["It is", "Why is the", "Mary and John", "What is 1+"]
    edit = tlt.Noise("all", scale=50)
    before, after = (tlt.trace(model, texts, keep="vocabulary", edits=edits) for edits in ((), edit))
    assert (before.final_token != after.final_token).any()
    with pytest.raises(tlt.TrajectoryError, match="answer=token"):
        tlt.compare(before, after)
    followed = [
        tlt.Prompt(text, answer=token, join="") for text, token in zip(texts, before.final_token.values, strict=True)
    ]
    close(tlt.trace(model, followed).margin, before.margin)


def test_regimes_name_their_target(run):
    followed = tlt.margins(run, target="B")
    names = set(tlt.regimes(followed).values)
    assert names and all(name.endswith(("_B_leads", "_B_trails")) for name in names)
    assert not tlt.summary(followed).filter(regex="stable_wrong").size


def test_blanked_rows_are_not_counted(run):
    blanked = run.where(run.subject == "physics")
    assert tlt.summary(blanked).n.item() == (run.subject == "physics").sum() < 40


def test_advice_can_be_followed_and_is_given_once(load):
    model = load("gpt2")
    model.tokenizer.chat_template = None
    prompt = tlt.Prompt("It is", ["A", "B"], "A")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for edits in ((), tlt.SkipBlocks([1]), tlt.SkipBlocks([2])):
            tlt.trace(model, prompt, edits=edits)
    (message,) = (str(warning.message) for warning in caught if warning.category is tlt.TrajectoryWarning)
    assert "of the probability" in message and "chat" not in message

import inspect
import io
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.plot import labels
from tl_trajectory.plot.gallery import plots_of

# `overview` returns several figures, and has a test of its own.
PLOTS = [name for name in tlt.plot.__all__ if inspect.isfunction(getattr(tlt.plot, name)) and name != "overview"]
ODD = ["$x^$", "_猫 \\frac", "नमस्ते \U00013000", "a\tb"]


@pytest.fixture(scope="module")
def arguments(model, load):
    """For every plot, arguments with hostile text wherever text can be."""
    prompts = [
        tlt.Prompt.multiple_choice(
            f"{ODD[i % 4]} {i}",
            ["x", "y"],
            i % 2,
            id=f"$^{i}$",
            labels=["$", "_"],
            join="",
            meta={"g": ODD[i % 4]},
            template=tlt.Template(""),
        )
        for i in range(32)
    ]
    run, one = tlt.trace(model, prompts, keep=("states", "vocabulary", "heads", "patterns")), prompts[0].id
    geometry, similar = tlt.aggregate(run, by="g", width=1), tlt.similarity(run, by="g", permutations=20)
    effects, by = tlt.span_effects(model, prompts[:4]), {"by": "g"}
    grid = tlt.patch_sweep(model, prompts[:4], "mlp", sources="zeros", over="span", method="gradient")
    routed = tlt.trace(load("olmoe"), prompts, keep="experts")
    written = tlt.generate(model, prompts[:4], max_new_tokens=2)
    glad = tlt.find_direction(model, prompts[:8], prompts[8:16])
    found = tlt.find_circuit(model, prompts, sources="zeros", metric="kl", size=16, method="ranked", steps=1)
    return {
        **dict.fromkeys(("patch_map", "top_cells", "gradient_audit"), ((grid,), {})),
        "steps": ((tlt.trace_steps(model, prompts[0], "It costs $x_1$. So."),), {}),
        "token_grid": ((tlt.trace_tokens(model, "$x_1$ <b>"),), {}),
        **dict.fromkeys(["trajectory", "scores", "top_tokens"], ((run, one), {})),
        **dict.fromkeys(["margins", "state_motion", "regimes"], ((run,), by)),
        **dict.fromkeys(["span_map", "coherence", "baselines", "rotation"], ((geometry,), {})),
        **dict.fromkeys(["similarity", "similarity_matrix", "layer_gap", "similarity_by_layer"], ((similar,), {})),
        "contributions": ((tlt.decompose(run),), {"by": run.g}),
        **dict.fromkeys(["early_exit", "risk_coverage"], ((tlt.early_exit(run),), {})),
        "lens_fit": ((tlt.fit_lens(model, prompts),), {}),
        **dict.fromkeys(["heads", "attention"], ((run,), {})),
        **dict.fromkeys(["circuit", "faithfulness"], ((found,), {})),
        "experts": ((routed,), {}),
        "routing": ((routed,), by),
        "direction": ((glad,), {}),
        "steering": ((tlt.steering_sweep(model, prompts[:4], glad, doses=[-1, 1], n_examples=0),), {}),
        "text_scores": ((tlt.score_texts(written, **{"$x^$": lambda text, prompt: len(text)}),), {}),
        "units": ((tlt.describe_units(model, prompts[:4], "mlp", {1: [2, 3]}),), {}),
        "probe": ((tlt.probe(run, "g", k=[1], seeds=[0]),), {}),
        "replay": ((tlt.replay(run, "mlp", [1], targets=run.prompt),), {}),
        "margin_shift": ((tlt.compare(run, run),), {}),
        "skip_sweep": ((tlt.skip_sweep(model, prompts, 1, run=run),), {}),
        "substitution": ((tlt.substitution_sweep(model, "mlp", [1], targets=prompts[:4], sources=prompts[4:8]),), {}),
        "span_effects": ((effects,), {}),
        "span_text": ((effects, prompts[2].id), {}),
        "label_preference": ((tlt.order_control(model, prompts[:4]),), {}),
    }


@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_keeps_the_contract(arguments, name):
    plot = getattr(tlt.plot, name)
    (args, kwargs), settings = arguments[name], dict(plt.rcParams)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        drawn = np.ravel(plot(*args, **kwargs))
        drawn[0].figure.savefig(io.BytesIO())
        ax = plt.subplots()[1]
        assert plot(*args, **kwargs, ax=ax) is ax and len(plt.get_fignums()) == 2
        ax.figure.savefig(io.BytesIO())
    assert drawn[0].has_data() and dict(plt.rcParams) == settings
    assert name in ("span_text", "similarity_matrix", "circuit", "units") or any(ax.get_xlabel() for ax in drawn)


def test_plots_draw_the_results_numbers(run, load, prompts):
    close(tlt.plot.margins(run).lines[0].get_ydata(), run.margin.median("prompt"))
    geometry = tlt.aggregate(run, by=["subject", "answer"])
    panels = [ax for ax in tlt.plot.span_map(geometry, "magnitude").ravel() if ax.images]
    close([ax.images[0].get_array().filled(np.nan) for ax in panels], geometry.span_magnitude)
    assert len({ax.images[0].get_clim() for ax in panels}) == 1
    ax = tlt.plot.coherence([tlt.aggregate(run), tlt.aggregate(tlt.trace(load("t5"), prompts, stack="encoder"))])
    assert ax.get_xlabel() == "Relative depth" and [line.get_xdata()[-1] for line in ax.lines] == [1, 1]
    assert ax.lines[0].get_xdata()[0] == 1 / run.sizes["layer"]  # the share of the blocks that have run


@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_takes_named_conditions(arguments, name):
    (first, *rest), kwargs = arguments[name]
    figure = np.ravel(getattr(tlt.plot, name)({"plain": first, "$hint$": first}, *rest, **kwargs))[0].figure
    texts = " ".join(text.get_text() for text in figure.findobj(Text))
    assert "plain" in texts and r"\$hint\$" in texts


def test_conditions_have_their_own_names_and_ordered_colours(run):
    ax = tlt.plot.margins({10: run, 0.5: run, 2: run})
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["10", "0.5", "2"]
    brightness = [sum(to_rgb(line.get_color())) for line in ax.lines[::2]]
    assert brightness[1] < brightness[2] < brightness[0]
    ax = tlt.plot.margins(run, ax=tlt.plot.margins(run))
    assert ax.lines[0].get_color() != ax.lines[2].get_color()
    line = tlt.plot.margins(run, label="mine", color="red").lines[0]
    assert (line.get_label(), line.get_color()) == ("mine", "red")


def test_panels_of_conditions_share_their_colour_scale(arguments):
    (grid,), _ = arguments["patch_map"]
    panels = tlt.plot.patch_map({"a": grid, "b": grid.assign(shift=3 * grid["shift"])})
    assert panels[0].images[0].get_clim() == panels[1].images[0].get_clim()


def test_the_users_settings_are_followed(run):
    settings = {"font.size": 7, "font.family": "serif", "figure.figsize": (3.3, 2.4), "lines.linewidth": 0.7}
    with plt.rc_context(settings | {"axes.prop_cycle": plt.cycler(color=["purple"])}):
        ax = tlt.plot.margins(run)
    assert (ax.xaxis.label.get_fontsize(), ax.xaxis.label.get_fontfamily()[0]) == (7, "serif")
    assert (ax.lines[0].get_linewidth(), ax.lines[0].get_color()) == (0.7, "purple")
    ax.figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    assert ax.figure.get_figwidth() == 3.3 and ax.get_position().width > 0.7 and ax.figure.bbox.contains(*legend.min)


def test_signed_values_diverge_about_zero(run):
    low, high = tlt.plot.span_map(tlt.aggregate(run), "cosine").images[0].get_clim()
    assert low == -high


def test_a_mark_without_its_letter_is_escaped(monkeypatch):
    monkeypatch.setattr(labels, "fonts", lambda: ([], range(0x10000)))
    assert labels.drawable("##\u0e48 \u0e01\u0e48 e\u0301") == "##\\u0e48 \u0e01\u0e48 e\u0301"


def test_an_axis_names_the_unit_of_its_margins(model, run):
    whole = tlt.trace(model, tlt.sample_prompts(limit=4, score_by="texts"), keep=())
    runs = {
        "logits": run,
        "nats": whole,
        "nats per character": tlt.margins(whole, normalize="characters"),
        "standard deviations": tlt.margins(run, calibrate=True),
    }
    for unit, scored in runs.items():
        assert tlt.plot.margins(scored).get_ylabel() == f"Margin ({unit})"
        assert tlt.plot.contributions(tlt.decompose(scored, "net")).get_ylabel() == f"Term ({unit})"
        assert tlt.plot.margin_shift(tlt.compare(scored, scored)).get_ylabel() == f"Shift of the margin ({unit})"
    assert tlt.plot.margins(runs).get_ylabel() == "Margin (units differ)"


def test_a_group_of_a_truth_value_names_its_field(run):
    n_right = int(run.correct.sum())
    _, titles = tlt.plot.margins(run, by="correct").get_legend_handles_labels()
    assert titles == [f"correct: False ({40 - n_right})", f"correct: True ({n_right})"]
    panels = plots_of(run, by="correct")["contributions"]()
    assert [panel.get_title() for panel in panels] == titles


def test_a_dot_shows_on_a_dark_cell_and_on_a_pale_one(model, questions):
    run = tlt.trace(model, questions, keep="heads")
    run["head_direct_term"][:] = 0
    run["head_direct_term"][0, 0, :2] = [10, 1]  # one prompt alone, so both intervals hold 0
    sweep = tlt.patch_sweep(model, questions, "attention", sources="zeros", over="head")
    sweep["shift"][:] = 0
    sweep["shift"][0, :2, 0] = [-10, 1]
    paled, _ = tlt.plot.heads({"small": run, "large": run.assign(head_direct_term=100 * run.head_direct_term)})
    for ax in (tlt.plot.heads(run), tlt.plot.patch_map(sweep, "mean_shift"), paled):
        ax.figure.set_dpi(200)
        ax.figure.canvas.draw()
        brightness = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3].mean(-1)
        dots = ax.transData.transform(ax.collections[0].get_offsets()).astype(int)
        assert len(dots) == 2
        for x, y in dots:
            assert np.ptp(brightness[y - 8 : y + 8, x - 8 : x + 8]) > 150


def test_models_of_different_depth_share_a_relative_axis(load, questions):
    runs = {"four": tlt.trace(load("llama"), questions), "three": tlt.trace(load("t5"), questions, stack="encoder")}
    ax = tlt.plot.margins(runs)
    assert ax.get_xlabel().startswith("Relative depth")
    for line in ax.get_legend_handles_labels()[0]:
        drawn = (line.get_transform() - ax.transData).transform(line.get_xydata())[:, 0]
        np.testing.assert_allclose(drawn, np.arange(1, len(drawn) + 1) / len(drawn))
    assert tlt.plot.margins({"a": runs["four"], "b": runs["four"]}).get_xlabel() == "Layer"


def test_one_call_draws_the_usual_figures_and_layers_run_upward(model, questions, run):
    grid = tlt.patch_sweep(model, questions, "attention", sources="zeros", over="head")
    figures = (
        tlt.plot.overview(grid) | tlt.plot.overview(run) | tlt.plot.overview(tlt.trace(model, questions, keep="heads"))
    )
    assert {"patch_map", "top_cells", "regimes", "margins", "heads", "first_top_tokens"} <= set(figures)
    over_layers = [ax for figure in figures.values() for ax in figure.axes if ax.get_ylabel().lower().endswith("layer")]
    assert len(over_layers) >= 4 and not any(ax.yaxis_inverted() for ax in over_layers)
    assert all(text.get_text().endswith("%") for text in figures["regimes"].axes[0].texts if text.get_text())
    plt.close("all")
    both = tlt.plot.overview({"plain": run, "other": run})["margins"]
    assert {"plain", "other"} <= {text.get_text() for text in both.findobj(Text)}


@pytest.mark.parametrize("place", [1, -1])
def test_attention_keeps_a_token_without_text(model, place):
    for trace in (tlt.trace, tlt.trace_tokens):
        run = trace(model, "What is the sum", keep="patterns")
        run["key_token"][:, place] = ""  # as SentencePiece decodes a lone space
        np.testing.assert_allclose(tlt.plot.attention(run, {1: 0}).images[0].get_array().sum(1), 1, atol=1e-3)


def test_attention_does_not_pool_runs_with_different_edits(model):
    plain = tlt.trace(model, tlt.Prompt("What is the", id="a"), keep="patterns")
    edited = tlt.trace(model, tlt.Prompt("What is the", id="b"), keep="patterns", edits=tlt.Ablate("mlp", [0]))
    with pytest.raises(tlt.TrajectoryError, match="different models, edits or settings"):
        tlt.plot.attention(xr.concat([plain, edited], "prompt", data_vars="minimal"))


def test_maps_of_routing_share_one_scale(arguments):
    (routed,), _ = arguments["routing"]
    idle = routed.assign(expert_weight=routed.expert_weight.where(routed.prompt == routed.prompt[0], 0))
    panels = tlt.plot.routing({"all": routed, "nearly idle": idle})
    busiest = 100 * float((routed.expert_weight != 0).mean("prompt").max())
    assert [ax.collections[0].get_clim() for ax in panels.ravel()] == [(0, busiest)] * 2


def test_a_figure_says_which_units_it_leaves_out(model):
    described = tlt.describe_units(model, ["What is the sum?"], "mlp", {1: range(14)})
    assert tlt.plot.units(described, 1).get_title() == "The first 12 of 14 units"


def test_a_figure_of_nothing_is_refused(arguments):
    with pytest.raises(tlt.TrajectoryError, match="must give them by layer"):
        tlt.plot.attention(*arguments["attention"][0], {})
    with pytest.raises(tlt.TrajectoryError, match="n=-1"):
        tlt.plot.units(*arguments["units"][0], -1)

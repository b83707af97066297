import inspect
import io
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from oracle import close

import tl_trajectory as tlt

ODD = ["$x^$", "_猫 \\frac", "नमस्ते \U00013000", "a\tb"]


@pytest.fixture(scope="module")
def arguments(model):
    """For every plot, arguments with hostile text wherever text can be."""
    prompts = [
        tlt.Prompt.multiple_choice(
            f"{ODD[i % 4]} {i}",
            ["x", "y"],
            i % 2,
            id=f"$^{i}$",
            labels=["$", "_"],
            meta={"g": ODD[i % 4]},
            template=tlt.Template(""),
        )
        for i in range(32)
    ]
    run, one = tlt.trace(model, prompts, keep=("states", "vocabulary", "heads")), prompts[0].id
    geometry, similar = tlt.aggregate(run, by="g", width=1), tlt.similarity(run, by="g", permutations=20)
    effects, by = tlt.span_effects(model, prompts[:4]), {"by": "g"}
    grid = tlt.patch_sweep(model, prompts[:4], "mlp", sources="zeros", over="span", method="gradient")
    return {
        **dict.fromkeys(("patch_map", "top_cells", "gradient_audit"), ((grid,), {})),
        "steps": ((tlt.trace_steps(model, prompts[0], "It costs $x_1$. So."),), {}),
        "token_grid": ((tlt.trace_tokens(model, "$x_1$ <b>"),), {}),
        **dict.fromkeys(["trajectory", "scores", "top_tokens"], ((run, one), {})),
        **dict.fromkeys(["margins", "state_motion", "regimes"], ((run,), by)),
        **dict.fromkeys(["span_map", "coherence", "baselines", "rotation"], ((geometry,), {})),
        **dict.fromkeys(["similarity", "similarity_matrix", "layer_gap"], ((similar,), {})),
        "contributions": ((tlt.decompose(run),), {"by": run.g}),
        "heads": ((run,), {}),
        "probe": ((tlt.probe(run, "g", k=[1], seeds=[0]),), {}),
        "replay": ((tlt.replay(run, "mlp", [1], targets=run.prompt),), {}),
        "margin_shift": ((tlt.compare(run, run),), {}),
        "skip_sweep": ((tlt.skip_sweep(model, prompts, 1, run=run),), {}),
        "substitution": ((tlt.substitution_sweep(model, "mlp", [1], targets=prompts[:4], sources=prompts[4:8]),), {}),
        "span_effects": ((effects,), {}),
        "span_text": ((effects, prompts[2].id), {}),
        "label_preference": ((tlt.order_control(model, prompts[:4]),), {}),
    }


@pytest.mark.parametrize("name", tlt.plot.__all__)
def test_every_plot_keeps_the_contract(arguments, name):
    plot = getattr(tlt.plot, name)
    if not inspect.isfunction(plot):
        return
    (args, kwargs), settings = arguments[name], dict(plt.rcParams)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        drawn = np.ravel(plot(*args, **kwargs))
        drawn[0].figure.savefig(io.BytesIO())
        ax = plt.subplots()[1]
        assert plot(*args, **kwargs, ax=ax) is ax and len(plt.get_fignums()) == 2
        ax.figure.savefig(io.BytesIO())
    assert drawn[0].has_data() and dict(plt.rcParams) == settings
    assert name in ("span_text", "similarity_matrix") or any(ax.get_xlabel() for ax in drawn)


def test_plots_draw_the_results_numbers(run, load, prompts):
    close(tlt.plot.margins(run).lines[0].get_ydata(), run.margin.median("prompt"))
    geometry = tlt.aggregate(run, by=["subject", "answer"])
    panels = [ax for ax in tlt.plot.span_map(geometry, "magnitude").ravel() if ax.images]
    close([ax.images[0].get_array().filled(np.nan) for ax in panels], geometry.span_magnitude)
    assert len({ax.images[0].get_clim() for ax in panels}) == 1
    ax = tlt.plot.coherence([tlt.aggregate(run), tlt.aggregate(tlt.trace(load("t5"), prompts, stack="encoder"))])
    assert ax.get_xlabel() == "Relative depth" and [line.get_xdata()[-1] for line in ax.lines] == [1, 1]

"""What the second release adds to the promises of `frozen`: every kind of work that it stored.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen_2.py tests/fixtures/release_2

Its fixtures are never written again.
"""

from pathlib import Path

import frozen
import numpy as np

import tl_trajectory as tlt
from tl_trajectory.cli import main

RELEASE = Path(__file__).parent / "fixtures" / "release_2"
SOME = frozen.QUESTIONS[2:6]
WHOLE = [tlt.Prompt.cloze(prompt.text, ["yes no", "both"], 0, id=prompt.id) for prompt in SOME]
OPEN = [tlt.Prompt.chat([("user", prompt.text)], answer="yes no", id=prompt.id) for prompt in SOME]


def resumable(model, lens):
    """Each new kind of work that is written to a folder, as a function of the options."""
    direction = np.linspace(-1, 1, model.cfg.d_model)
    edits = [
        tlt.Noise("question"),
        tlt.Steer(direction, [1]),
        tlt.ProjectOut(direction, [2]),
        tlt.Ablate("mlp", {0: [3]}),
        tlt.MaskSpan("option_A", layers=[3]),
    ]
    before_the_last = range(model.cfg.n_layers - 1)  # in the last block, rounding alone would rank most cells
    return {
        "whole_run": lambda **options: tlt.trace(model, WHOLE, keep=(), **options),
        "open_run": lambda **options: tlt.trace(model, OPEN, keep=(), **options),
        "steered_run": lambda **options: tlt.trace(model, SOME, edits=edits, keep=(), lens=lens, **options),
        "tokens_run": lambda **options: tlt.trace_tokens(model, "What is the", **options),
        "steps_run": lambda **options: tlt.trace_steps(model, SOME[:2], ["One.", "Two. Three."], **options),
        "patch_sweep": lambda **options: tlt.patch_sweep(
            model, SOME, "mlp", sources=SOME[::-1], over="span", layers=before_the_last, **options
        ),
    }


def freeze_the_other_kinds(model, target):
    """What the first release stored too, as this one writes it, and the kinds of folder besides unfinished ones."""
    stored = frozen.analyses(model) | {name: work() for name, work in frozen.resumable(model).items()}
    stored["full_run"] = stored.pop("whole_run")
    stored["head_terms"] = tlt.decompose(stored["full_run"], "heads")
    stored["averaged_run"] = tlt.margins(stored["order_control"])
    stored["targeted_run"] = tlt.margins(stored["run"], target="B")
    stored["gradient_map"] = tlt.patch_sweep(model, SOME, "attention", sources="zeros", over="head", method="gradient")
    for name, result in stored.items():
        tlt.save(result, target / "results" / f"{name}.nc")
    for name in ("run", "substitution_sweep"):
        frozen.resumable(model)[name](out=target / "unfinished" / name, shard=(0, 2))
    for name in ("run", "substitution_sweep", "skip_sweep"):
        frozen.resumable(model)[name](out=target / "finished" / name)
    tlt.trace_steps(model, SOME[:2], max_new_tokens=6, out=target / "finished" / "written_chains")
    analysis = target / "finished" / "analysis"
    main(["early-exit", str(target / "finished" / "run"), "--out", str(analysis)], standalone_mode=False)
    for output in [*analysis.glob("figures/*"), *analysis.glob("*.csv"), *analysis.glob("summary.*")]:
        output.unlink(missing_ok=True)


def freeze(target):
    model = frozen.load("llama", "models")
    freeze_the_other_kinds(model, target)
    lens = tlt.fit_lens(model, frozen.QUESTIONS).save(target / "lens")
    tlt.save(tlt.early_exit(tlt.trace(model, SOME)), target / "results" / "early_exit.nc")
    for name, work in resumable(model, lens).items():
        tlt.save(work(), target / "results" / f"{name}.nc")
        work(out=target / "unfinished" / name, shard=(0, 2))


if __name__ == "__main__":
    frozen.run_as_script(freeze)

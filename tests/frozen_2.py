"""What the second release adds to the promises of `frozen`: its interface, and its new kinds of stored work.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen_2.py tests/fixtures/release_2

Its fixtures are never written again.
"""

from pathlib import Path

import frozen
import numpy as np

import tl_trajectory as tlt

RELEASE = Path(__file__).parent / "fixtures" / "release_2"
SOME = frozen.QUESTIONS[2:6]
WHOLE = [tlt.Prompt.cloze(prompt.text, ["yes no", "both"], 0, id=prompt.id) for prompt in SOME]
OPEN = [tlt.Prompt.chat([("user", prompt.text)], answer="yes no", id=prompt.id) for prompt in SOME]


def interface():
    described = frozen.interface()
    methods = {f"Prompt.{name}": getattr(tlt.Prompt, name) for name in vars(tlt.Prompt) if name[0] != "_"}
    methods |= {f"{edit}.hooks": getattr(tlt, edit).hooks for edit in ("Steer", "ProjectOut", "Noise")}
    described["signatures"] |= {name: frozen.signature(method) for name, method in methods.items() if callable(method)}
    return described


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


def freeze(target):
    frozen.write_interface(target, interface())
    model = frozen.load("llama", "models")
    lens = tlt.fit_lens(model, frozen.QUESTIONS).save(target / "lens")
    tlt.save(tlt.early_exit(tlt.trace(model, SOME)), target / "results" / "early_exit.nc")
    for name, work in resumable(model, lens).items():
        tlt.save(work(), target / "results" / f"{name}.nc")
        work(out=target / "unfinished" / name, shard=(0, 2))


if __name__ == "__main__":
    frozen.run_as_script(freeze)

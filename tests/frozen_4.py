"""What the fourth release adds to the promises of `frozen`: its manual, its kinds of result, and folders with phases.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen_4.py tests/fixtures/release_4

Its fixtures are never written again.
"""

from functools import partial
from pathlib import Path

import frozen
from frozen_3 import PAIRS, freeze_the_manual

import tl_trajectory as tlt

RELEASE = Path(__file__).parent / "fixtures" / "release_4"


def kinds(llama, mixture):
    """Each new kind of result, and the new forms of earlier kinds."""

    def scored(*edits):
        written = tlt.generate(llama, PAIRS, edits=edits, n=2, temperature=1.0, max_new_tokens=3)
        return tlt.score_texts(written, length=lambda text, prompt: len(text))

    routed = partial(tlt.trace, mixture, PAIRS, keep="experts")
    return {
        "sweep": partial(tlt.sweep, llama, PAIRS, {"mlp": tlt.Ablate("mlp", 1), "skip": tlt.SkipBlocks(2)}),
        "scored_texts": scored,
        "text_comparison": lambda: tlt.compare(scored(), scored(tlt.Ablate("mlp", 1))),
        "rollouts": partial(tlt.trace_steps, llama, PAIRS[0], "It is so. Why?", rollouts=2, max_new_tokens=2, keep=()),
        "expert_run": routed,
        "expert_terms": lambda: tlt.decompose(routed(), "experts"),
        "routing": lambda: tlt.decompose(routed(), "routing"),
        "layer_map": partial(tlt.patch_sweep, llama, PAIRS, "mlp", sources=tlt.Source(layer=3), over=None),
    }


def with_phases(llama, out):
    return tlt.find_circuit(llama, PAIRS[:4], sources="paired", size=8, n_batches=2, steps=1, out=out)


def freeze(target):
    llama, mixture = (frozen.load(family, "models") for family in ("llama", "mixtral"))
    freeze_the_manual(target)
    for name, work in kinds(llama, mixture).items():
        tlt.save(work(), target / "results" / f"{name}.nc")
    with_phases(llama, target / "finished" / "circuit")


if __name__ == "__main__":
    frozen.run_as_script(freeze)

"""The kinds of result that the third release adds to the promises of `frozen`.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen_3.py tests/fixtures/release_3

Its fixtures are never written again.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import frozen

import tl_trajectory as tlt

RELEASE = Path(__file__).parent / "fixtures" / "release_3"
PAIRS = [tlt.Prompt(f"{word} is the c", ["A", "B"], "A", word, paired_with=f"{word} is the y") for word in "abcdef"]
FEATURES = tlt.Features(SimpleNamespace(encode=lambda x: x.relu(), decode=lambda f: f), "residual", 1)
RESUMABLE = ("completions", "neuron_map")
SCORED = RELEASE / "scored"  # the folder of an edge_sweep that was stopped before its audit


def kinds(model):
    """Each new kind of result, as a function of the options."""
    direction = partial(tlt.find_direction, model, PAIRS, ["Mary", "John", "What is"])
    neurons = dict(sources="paired", over="neuron", method="gradient", layers=[0, 1], audit=5)
    steering = dict(layers=[1], doses=[-2, 2], texts=["What is the sum of all?"], max_new_tokens=2)
    return {
        "completions": partial(tlt.generate, model, PAIRS, max_new_tokens=4, temperature=1.0),
        "neuron_map": partial(tlt.patch_sweep, model, PAIRS, "mlp", **neurons),
        "edge_sweep": partial(tlt.edge_sweep, model, PAIRS, sources="paired", audit=2),
        "circuit": partial(tlt.find_circuit, model, PAIRS, sources="paired", metric="kl", size=8, method="ranked"),
        "units": partial(tlt.describe_units, model, PAIRS, "mlp", {1: [3]}, n=2),
        "direction": direction,
        "steering_sweep": lambda **options: tlt.steering_sweep(model, PAIRS, direction(), **steering, **options),
        "inside_run": partial(tlt.trace, model, PAIRS, keep=("patterns", FEATURES), position=-2),
    }


def freeze(target):
    for name, work in kinds(frozen.load("llama", "models")).items():
        tlt.save(work(), target / "results" / f"{name}.nc")
        if name in RESUMABLE:
            work(out=target / "unfinished" / name, shard=(0, 2))
        if name == "edge_sweep":
            stop = mock.patch(f"{work.func.__module__}._auditing", side_effect=KeyboardInterrupt)
            with stop, suppress(KeyboardInterrupt):
                work(out=target / SCORED.name)


if __name__ == "__main__":
    frozen.run_as_script(freeze)

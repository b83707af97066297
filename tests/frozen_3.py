"""What the third release adds to the promises of `frozen`: its manual, and its kinds of result and of folder.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen_3.py tests/fixtures/release_3

Its fixtures are never written again.
"""

import inspect
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import frozen
import manual

import tl_trajectory as tlt
from tl_trajectory.cli import main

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


def searches(model):
    """Work whose folder holds more than shards."""
    circuit = dict(sources="paired", size=8, n_batches=3, steps=2)
    return {
        "learned_circuit": partial(tlt.find_circuit, model, PAIRS, **circuit),
        "edge_sweep": kinds(model)["edge_sweep"],
        "steering_sweep": kinds(model)["steering_sweep"],
        "written_chains": partial(tlt.trace_steps, model, frozen.QUESTIONS[2:4], max_new_tokens=6),
        "paper_skips": partial(tlt.skip_sweep, model, frozen.QUESTIONS, 1, windows="paper", corrected=False),
    }


def arguments_of(item):
    return [] if isinstance(item, type) and issubclass(item, Exception) else list(inspect.signature(item).parameters)


def freeze_the_manual(target):
    frozen.write_json(target / "manual.json", manual.examples())
    callables = {name: item for name, item in manual.public().items() if callable(item)}
    frozen.write_json(target / "arguments.json", {name: arguments_of(item) for name, item in callables.items()})
    flags = {
        name: [flag for own in command.params for flag in own.opts + own.secondary_opts if flag.startswith("-")]
        for name, command in main.commands.items()
    }
    frozen.write_json(target / "flags.json", flags)


def freeze_the_folders(target):
    model = frozen.load("llama", "models")
    for name, work in searches(model).items():
        work(out=target / "finished" / name)
    stop = mock.patch("tl_trajectory.experiments.circuits.find_circuit._testing", side_effect=KeyboardInterrupt)
    with stop, suppress(KeyboardInterrupt):
        searches(model)["learned_circuit"](out=target / "searched")
    tlt.save(tlt.load(target / "finished" / "learned_circuit"), target / "circuit.json")
    tlt.fit_lens(model, frozen.QUESTIONS).save(target / "lens")
    run = tlt.trace(model, frozen.QUESTIONS)
    tlt.save(tlt.fit_probe(run, "topic", 2), target / "analyses" / "probe.nc")
    tlt.save(tlt.decompose(run), target / "analyses" / "terms.nc")
    tlt.save(
        tlt.compare(run, tlt.trace(model, frozen.QUESTIONS, edits=tlt.SkipBlocks(1))),
        target / "analyses" / "comparison.nc",
    )


def freeze(target):
    freeze_the_manual(target)
    freeze_the_folders(target)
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

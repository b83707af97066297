"""What a release promises: its stored files and its numbers.

Run with a release on the path, this writes the fixtures that `tests/release` holds later code to:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen.py tests/fixtures/NAME

A release's fixtures are never written again.
"""

import contextlib
import json
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import tiny
import torch

import tl_trajectory as tlt

MODELS = [
    *((family, None) for family in "gpt2 llama qwen2 mistral pythia gemma2 olmo2 mixtral bert t5 flan".split()),
    *((family, None) for family in "opt opt350 bloom granite qwen3 phi3 mamba".split()),
    ("t5", "encoder"),
    ("flan", "encoder"),
]
TEMPLATE = tlt.Template("Pick.")
QUESTIONS = [
    tlt.Prompt.multiple_choice(
        f"What is {i}+{7 * i}?",
        ["yes", "no", "both"][: 3 - (i == 1)],
        i % 2,
        id=f"q{i}",
        meta={"topic": "ab"[i // 2 % 2]},
        template=TEMPLATE,
    )
    for i in range(16)
]


def portable_weights(name, weight):
    """The same bits on every machine and under every version of torch, so that fingerprints hold."""
    draws = np.random.default_rng(zlib.crc32(name.encode())).integers(-256, 257, weight.shape) / 1024
    is_gain = weight.ndim == 1 and not name.endswith("bias")
    weight.copy_(torch.from_numpy(draws + is_gain))


def load(family, root):
    return tlt.load_model(tiny.build(family, Path(root) / family, portable_weights))


def steer(x, hook):
    return x + 0.5


def resumable(model):
    """Each kind of work that is written to a folder, as a function of the options."""
    some, hook = QUESTIONS[:4], tlt.Hook("blocks.1.hook_resid_post", steer, position="decision")
    edits = [hook, tlt.Ablate("attention", [2], heads=[1], reference=some), tlt.Substitute("mlp", [0], some[0])]
    edits += [tlt.MaskSpan("option_A"), tlt.SkipBlocks([3])]

    def apply_probe(**options):
        fitted = tlt.load(Path(__file__).parent / "fixtures" / "release_1" / "results" / "probe.nc")
        return tlt.apply_probe(model, fitted, some, **options)

    return {
        "run": lambda **options: tlt.trace(model, some, keep=("states", "vocabulary"), **options),
        "edited_run": lambda **options: tlt.trace(model, some, edits=edits, keep=(), **options),
        "chat_run": lambda **options: tlt.trace(model, some, chat=True, keep=(), **options),
        "skip_sweep": lambda **options: tlt.skip_sweep(model, some, 2, **options),
        "span_effects": lambda **options: tlt.span_effects(model, some, threshold=0.05, **options),
        "order_control": lambda **options: tlt.order_control(model, some, **options),
        "substitution_sweep": lambda **options: tlt.substitution_sweep(
            model, "mlp", [2], targets=some, sources=QUESTIONS[4:6], method="step", **options
        ),
        "probe_scores": apply_probe,
    }


def analyses(model):
    """One result of each kind that is not written to a folder."""
    run = tlt.trace(model, QUESTIONS)
    small, ids = run.isel(prompt=range(4)), run.prompt.values
    geometry = tlt.aggregate(small, by="topic", corrected=False)
    table = pd.DataFrame({"prompt": "q", "layer": [0, 1], "margin": [0, 2], "attention": 1.5, "mlp": 0.5})
    return {
        "whole_run": tlt.trace(model, QUESTIONS[:2], keep=("states", "residual", "vocabulary", "heads")),
        "table_run": tlt.from_table(table),
        "stability": tlt.stability(small),
        "regimes": tlt.regimes(small),
        "terms": tlt.decompose(small, "step"),
        "drift_regression": tlt.drift_regression(run),
        "replay": tlt.replay(run, "mlp", [2, 3], targets=ids[:5], sources=ids[5:8], method="step"),
        "comparison": tlt.compare(small, tlt.trace(model, QUESTIONS[:4], edits=tlt.SkipBlocks([1]))),
        "geometry": geometry,
        "similarity": tlt.similarity(run, by="topic", permutations=20),
        "centroid_tokens": tlt.centroid_tokens(model, geometry, 2),
        "permutation_control": tlt.permutation_control(model, geometry),
        "token_span_map": tlt.token_span_map(model, small, " A"),
        "probe_sweep": tlt.probe(run, "topic", k=[1], seeds=[0], folds=2),
        "probe": tlt.fit_probe(run, "topic", 2),
    }


def calculations(model, stack):
    """By name, functions that each give one array of a model's numbers."""
    some = QUESTIONS[:2]
    prefix = f"{stack or 'decoder'}_" if hasattr(model, "decoder_blocks") else ""

    def trace(**options):
        return tlt.trace(model, some, stack=stack, **options)

    def call(experiment, *args, **options):
        return experiment(model, *args, stack=stack, **options)

    edits = {
        "skip": tlt.SkipBlocks([1]),
        "ablate": tlt.Ablate("attention", [1], heads=[2], reference=some),
        "ablate everywhere": tlt.Ablate("mlp", [0, 2], position="all"),
        "substitute": tlt.Substitute("residual", [1], some[::-1]),
        "mask": tlt.MaskSpan("question"),
        "delete": tlt.DeleteSpan("question"),
        "hook": tlt.Hook(f"{prefix}blocks.1.hook_resid_post", steer, position="decision"),
    }
    pairs = {"targets": some, "sources": QUESTIONS[2:4], "method": "step"}
    return {
        "score": lambda: trace().score,
        "drift": lambda: trace().drift,
        "raw lens": lambda: trace(lens="raw").margin,
        "option mass": lambda: trace().option_mass,
        "step terms": lambda: tlt.decompose(trace(), "step"),
        "direct terms": lambda: tlt.decompose(trace(), "direct"),
        "edited terms": lambda: tlt.decompose(trace(edits=edits["hook"]), "step"),
        "head terms": lambda: trace(keep="heads").head_term,
        "head terms by span": lambda: trace(keep="heads").head_span_term.sum("head"),
        "kl": lambda: trace(keep="vocabulary").kl,
        "state": lambda: trace().state[..., :3],
        "logit cosine": lambda: trace().logit_cosine,
        "rotation": lambda: tlt.aggregate(trace()).rotation,
        "skip_sweep": lambda: call(tlt.skip_sweep, some, 1).choice_shift,
        "span_effects": lambda: call(tlt.span_effects, some).effect,
        "order_control": lambda: call(tlt.order_control, some).lead_share,
        "live substitution": lambda: call(tlt.substitution_sweep, "mlp", [2], **pairs).live_shift,
        "replayed substitution": lambda: call(tlt.substitution_sweep, "mlp", [2], **pairs).replay_shift,
        **{name: lambda edit=edit: trace(edits=edit).margin for name, edit in edits.items()},
    }


def numbers(model, stack):
    """The calculations that this model supports."""
    supported = {}
    for name, calculate in calculations(model, stack).items():
        try:
            values = calculate().values
        except tlt.TrajectoryError:
            continue
        supported[name] = np.vectorize(lambda value: float(f"{value:.7g}"))(values).tolist()
    return supported


def write_json(path, entries):
    """One entry a line, so that the file can be read and compared."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def freeze(target):
    for family, stack in MODELS:
        write_json(target / "numbers" / f"{family}_{stack or 'default'}.json", numbers(load(family, "models"), stack))
    model = load("llama", "models")
    for name, result in analyses(model).items():
        tlt.save(result.assign_attrs(model="llama"), target / "results" / f"{name}.nc")
    for name, work in resumable(model).items():
        tlt.save(work().assign_attrs(model="llama"), target / "results" / f"{name}.nc")
        work(out=target / "unfinished" / name, shard=(0, 2))


def run_as_script(write_fixtures):
    """Write fixtures to the folder that the command line names. The models go to a scratch folder."""
    warnings.simplefilter("ignore", tlt.TrajectoryWarning)
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_fixtures(target)
    for lock in target.rglob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    run_as_script(freeze)

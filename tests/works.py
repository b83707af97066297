"""A small call of every experiment."""

import torch
from oracle import same_numbers

import tl_trajectory as tlt

SHORT = [tlt.Prompt(f"a {i}c de f", ["A", "B"], "A", spans={"name": (2, 4)}) for i in range(3)]
SOURCES = [prompt.replace_text("c", "y") for prompt in SHORT]
CLOZE = [tlt.Prompt.cloze(prompt.text, ["the cat", "yes"], 0) for prompt in SHORT]
EDITS = [
    tlt.SkipBlocks([1]),
    tlt.Ablate("attention", {0: [1]}, reference=SHORT),
    tlt.Substitute("mlp", [2], SOURCES[0]),
    tlt.Steer(torch.linspace(-1, 1, 32), [2]),
    tlt.ProjectOut(torch.linspace(0, 1, 32), [0]),
    tlt.MaskSpan("name"),
]
MANY = [tlt.Prompt(f"a {i}c de f", ["A", "B"], "A", meta={"kind": "ab"[i % 2]}) for i in range(10)]
TEXTS = [f"{i} is the cat, and {i * i} is no cat" for i in range(12)]
QUESTION = tlt.Prompt.multiple_choice("Why?", ["yes", "no"], 0, template=tlt.Template("Pick."))


def same_values(found, wanted):
    """Statistics that a few prompts leave undefined are left out, and so are ranks, which rounding can swap."""
    names = [name for name in wanted if wanted[name].notnull().any() and name not in ("setup_hash", "basis", "rank")]
    same_numbers(found[names], wanted[names])


def direction(model):
    return tlt.find_direction(model, MANY, label="kind")


def probed(model):
    return tlt.apply_probe(model, tlt.fit_probe(tlt.trace(model, MANY, keep="states"), "kind", k=2), SHORT)


def cached(model):
    ids = tlt.tokenize(model, SHORT[0]).ids
    return tlt.from_cache(model, model.run_with_cache(ids)[1], SHORT[0], tokens=ids)


def centroids(model):
    return tlt.centroid_tokens(model, tlt.aggregate(tlt.trace(model, MANY, keep="states"), by="kind"), 3)


def circuit(model, **options):
    others = [prompt.replace_text("a ", "no ") for prompt in MANY]
    found = tlt.find_circuit(model, MANY, sources=others, size=20, steps=1, **{"n_batches": 2} | options)
    # The interval of a ratio over two held-out prompts magnifies rounding.
    return found.drop_vars([name for name in found if name.endswith(("_low", "_high"))])


def swept(model, **options):
    return tlt.sweep(model, SHORT, dict(enumerate(EDITS)), **options)


WORKS = {
    "trace": lambda model: tlt.trace(model, SHORT, keep=("states", "residual", "vocabulary"), batch_tokens=12),
    "heads": lambda model: tlt.trace(model, SHORT, keep="heads"),
    "edits": lambda model: tlt.trace(model, SHORT, edits=EDITS),
    "whole": lambda model: tlt.trace(model, CLOZE),
    "open": lambda model: tlt.trace(model, tlt.Prompt("a b", answer="the cat")),
    "skipping": lambda model: tlt.skip_sweep(model, SHORT, 2),
    "spans": lambda model: tlt.span_effects(model, SHORT, method="mask"),
    "substitution": lambda model: tlt.substitution_sweep(model, "mlp", [2], targets=SHORT, sources=SOURCES),
    "patching": lambda model: tlt.patch_sweep(model, SHORT, "attention", sources=SOURCES, over="head"),
    "paths": lambda model: tlt.patch_sweep(model, SHORT, "attention", sources="mean", over=None, receivers="logits"),
    "gradient": lambda model: tlt.patch_sweep(model, SHORT, "mlp", sources=SOURCES, over=None, method="gradient"),
    "generation": lambda model: tlt.generate(model, SHORT, edits=EDITS[3], max_new_tokens=3),
    "samples": lambda model: tlt.generate(
        model, SHORT, n=3, temperature=1, top_p=0.9, stop="e", max_new_tokens=3, batch_size=2
    ),
    "edges": lambda model: tlt.edge_sweep(model, SHORT, sources=SOURCES, audit=4),
    "circuit": lambda model: tlt.trace(model, SHORT, edits=tlt.Circuit(["input->m0", "m0->logits"], SOURCES)),
    "long": lambda model: tlt.trace(model, tlt.Prompt("ab " * 100, ["A", "B"], "A")),
    "neurons": lambda model: tlt.patch_sweep(model, SHORT, "mlp", sources=SOURCES, over="neuron", layers=[3]),
    "sweep": swept,
    "kl": lambda model: swept(model, metric="kl"),
    "integrated": lambda model: tlt.patch_sweep(
        model, SHORT, "residual", sources=SOURCES, method="integrated", steps=2
    ),
    "search": circuit,
    "direction": direction,
    "steering": lambda model: tlt.steering_sweep(
        model, SHORT, direction(model), layers=[2], doses=[2], max_new_tokens=2
    ),
    "lens": lambda model: tlt.trace(model, SHORT, lens=tlt.fit_lens(model, TEXTS, steps=1)),
    "units": lambda model: tlt.describe_units(model, TEXTS, "mlp", {0: [1], 3: [2]}, n=2),
    "order": lambda model: tlt.order_control(model, QUESTION),
    "tokens": lambda model: tlt.trace_tokens(model, "What is the"),
    "steps": lambda model: tlt.trace_steps(model, QUESTION, "It is not A. It is B."),
    "probe": probed,
    "cache": cached,
    "centroids": centroids,
}

"""The title of each figure in the report, and the definition of its terms."""

from ...analysis.causal.find_circuit import tested_on
from ...analysis.causal.patch_sweep import COLUMNS
from ...results.schema import Result
from ..labels import map_title

INTERVALS = "Bands are 95% intervals."
CAPTIONS = {
    "regimes": ("Regimes", "The share of the prompts in each regime, as defined above."),
    "margins": ("Margins", "The median margin after each layer. The band holds the middle half of the prompts."),
    "state_motion": (
        "State against motion",
        "A point is one prompt in one block: its margin before the block, and the drift, which is the block's change "
        "of the margin.",
    ),
    "contributions": (
        "What moves the margin",
        f"A term is the mean change of the margin across one part of a block. {INTERVALS} Layer 0 mostly cancels the "
        "arbitrary readout of the embeddings, and is no finding.",
    ),
    "early_exit": (
        "Stopping early",
        f"How often the option that leads at a layer is correct, and how often it is the final choice. {INTERVALS}",
    ),
    "risk_coverage": (
        "Foreseeing errors",
        "The errors among the prompts that a predictor trusts most. The lead is the top option's over the next, layers "
        "held is how long it has led, and steadiness is its least lead over the tail.",
    ),
    "steps": ("Chains of thought", "The margin by layer, when the chain is cut short and the answer is asked for."),
    "first_token_grid": (
        "Top tokens along the first text",
        "Each layer's top token at each position, shaded by the probability of the token that does come next.",
    ),
    "heads": ("Heads", "A head's direct attribution is the part of the final margin that it writes itself."),
    "baselines": (
        "Coherence",
        "An update is a block's change of all logits. Coherence is the mean cosine of the prompts' updates with their "
        f"mean, corrected for the number of prompts. {INTERVALS} The other panels compare adjacent layers.",
    ),
    "rotation": (
        "Rotation",
        "The angle between the mean updates of successive blocks. The fragile window of blocks turns most, and the "
        f"critical one least. The corrected angle does not depend on the number of prompts. {INTERVALS}",
    ),
    "span_cosine": ("Span map", "The cosine of the mean change of the logits between two layers with that over all."),
    "span_magnitude": ("Span sizes", "The length of the mean change of the logits between two layers, per layer."),
    "span_token_mean": ("One token", "The mean change of its logit between two layers, per layer."),
    "span_token_variance": ("Its variance", "How that change varies over the prompts."),
    "span_effects": (
        "Span effects",
        "A span is a named part of a prompt. Its effect is the answer's lead with it, minus that without it. The "
        "centred effect takes the lead over the mean of the other options.",
    ),
    "patch_map": (
        "Patching map",
        "The shift is the change of the final margin, or of the metric that the scale names.",
    ),
    "top_cells": ("Largest cells", "The cells with the largest mean shift, with 95% intervals of value and of rank."),
    "gradient_audit": ("Audit", "The gradient's estimate of some cells, against their exact patches."),
    "attention": ("Attention", "Where the heads that rest least on the first token attend."),
    "units": ("Units", "The contexts in which each neuron or feature fires most, and the tokens that it promotes."),
    "direction": ("Direction", f"How well the difference of two sets' means separates other prompts. {INTERVALS}"),
    "steering": (
        "Steering",
        "What adding the direction does to the metric, against what it costs on ordinary text. Numbers are doses.",
    ),
    "circuit": (
        "Circuit",
        "An edge carries one head's or MLP's output into the input of a later one. Its width shows how far the metric "
        "moves if it alone carries the source's activation.",
    ),
    "faithfulness": (
        "Faithfulness",
        "How much of the model's behaviour a circuit keeps: 0 is none, and 1 all. The error is "
        f"the mean distance of a prompt from the whole model. {INTERVALS}",
    ),
    "skip_sweep": (
        "Skipping blocks",
        "The share of final choices that change when a window of blocks is skipped. The borderline fifth are the "
        "prompts nearest a change.",
    ),
    "substitution": (
        "Substitution",
        "A point is a target with a source's outputs. Its live shift is from running the model, and its replayed one "
        "from adding up recorded terms.",
    ),
    "label_preference": ("Labels", f"How often each label leads, over all rotations of the options. {INTERVALS}"),
    "margin_shift": ("Shift of the margin", f"The second run's margin minus the first's. {INTERVALS}"),
    "replay": ("Replay", "The mean margin as recorded, and with a component's terms exchanged. No model is run."),
    "similarity": ("Similarity", "The cosine of the means of two samples: of one group, and of different groups."),
    "similarity_matrix": ("Groups", "The cosine of the mean updates of each two groups, averaged over the layers."),
    "similarity_by_layer": ("Similarity by layer", f"Of samples of one group, and of different groups. {INTERVALS}"),
    "layer_gap": ("Where groups part", f"Similarity within groups minus that between them. {INTERVALS}"),
    "probe": ("Probe", "How well a linear classifier reads the label from the first k blocks' changes of the logits."),
    "lens_fit": ("Fitted lens", f"How far each layer's readout is from the final one, on held-out text. {INTERVALS}"),
}
TITLES = {"skip_sweep": "Skipping blocks", "edge_sweep": "Edges", "steering_sweep": "Steering"}
# For each kind of source of a map: what it is called, and what a cell does.
SOURCES = {
    "zeros": ("with zeros", "A cell sets one activation to zero."),
    "mean": ("with the mean", "A cell replaces one activation with its mean over the reference prompts."),
    "knockout": ("", "A cell keeps some tokens from attending to those of its column."),
    "prompts": (
        "from source prompts",
        "A cell writes one activation of a source prompt into the prompt. Recovery is its shift as a share of the gap "
        "to the source: 0 is the prompt, and 1 the source.",
    ),
}


def _source(sweep: Result) -> tuple[str, str]:
    kind = "knockout" if sweep.attrs["component"] == "knockout" else sweep.attrs["sources"].partition(" ")[0]
    return SOURCES.get(kind, SOURCES["prompts"])


def title_of(result: Result) -> str:
    """That of a result's section."""
    kind: str = result.attrs["kind"]
    if kind != "patch_sweep":
        return TITLES.get(kind, kind.replace("_", " ").capitalize())
    columns = [dim for dim in COLUMNS if dim in result.coords]
    metric = "" if result.attrs["metric"] == "margin" else f"in {result.attrs['metric'].replace('_', ' ')}"
    return ", ".join(filter(None, [map_title(result), f"by {[*columns, 'layer'][0]}", _source(result)[0], metric]))


def caption_of(name: str, result: Result) -> tuple[str, str]:
    """The title and the caption of one of a result's figures."""
    title, caption = CAPTIONS[name]
    if name == "faithfulness":
        caption += f" All is measured on {tested_on(result)} prompts."
    return title, f"{_source(result)[1]} {caption}" if name == "patch_map" else caption

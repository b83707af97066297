"""The terms of a report, each of which is explained where it first appears."""

import re
from collections.abc import Collection

from markupsafe import Markup

from ...analysis.decisions.regimes import FLOOR, default_tail
from ...results.record import Record
from ...results.schema import Result

MARGINS = {
    "token": "the answer's logit minus that of the strongest other option",
    "whole": "the log-probability of the answer's whole text minus that of the strongest other choice",
    "open": "the answer's logit minus that of the strongest other token of the vocabulary; for an answer of several "
    "tokens, the least such lead",
}
# By the pattern that finds its use: a term, and what it means.
TERMS = {
    r"\d%?\]": ("[low, high]", "a 95% interval, of that number alone."),
    r"group\(s\)|n_groups": ("group", "prompts of one text, parent or item, which count as one piece of evidence."),
    "shift": ("shift", "the metric with an edit, minus that without it."),
    "confirmed": ("confirmed", "measured on held-out prompts, after the others chose where to look."),
    r"estimated|exact_shift": ("estimated", "read from a gradient, without making the edit. An exact shift makes it."),
    "corrected for": ("corrected for", "tested more strictly, since one of many may be large by luck (Bonferroni)."),
    r"(head|neuron|feature|expert) \d+\.\d": ("L.N", "number N of layer L. Both are counted from 0."),
    r"\b(kv|attn) \d": ("kv, attn", "keys and values that several heads share, and a layer's whole attention."),
    r"MLP": ("MLP", "a layer's feed-forward part, which follows its attention."),
    r"\b[Ee]xperts?\b": ("expert", "one of a layer's many small MLPs, of which a router chooses a few for each token."),
    r"\bedges?\b": (
        "edge",
        "carries the output of the embeddings (input), a head or an MLP to a later MLP, to the logits, or to the "
        "query, key or value of a later head.",
    ),
    "KL|_kl|\\bkl\\b": ("KL divergence", "how far a distribution of the next token is from the unedited one."),
    "AUC|auc": ("AUC", "how often one of two prompts from different sets is placed rightly. Chance is 0.5."),
    "eyond chance|excess": ("excess, beyond chance", "what is left once any liking for a letter or length is removed."),
    r"\bterms?\b|net_": ("term", "the change of the margin across one part of a block. A net one has chance left in."),
    "parting|margins part": (
        "parting layer",
        "the first at which the mean distance of two runs' margins exceeds half of its largest.",
    ),
    "recovery": ("recovery", "a shift as a share of the gap to the source: 0 is the prompt, and 1 the source."),
    r"\brank\b": ("rank", "the place by size, from 1."),
    "is_clear": ("is_clear", "whether the interval lies beyond what rounding can give, with no correction."),
    "flip_share": ("flip_share", "the share of the prompts whose choice changes."),
    "borderline": ("borderline", "the fifth of the prompts that are nearest a change of choice."),
    "commitment_layer": ("commitment_layer", "the median. With leading_, only where the final margin is above 0."),
    "_fewest": ("_fewest, _most", "the range of a regime's count under other tails and floors."),
    "(label|length)_tie": (
        "label_tie, length_tie",
        "from 0 to 1, how far regimes go with the answer's label or length.",
    ),
    "drift_r2": (
        "drift_r2",
        "how much of the blocks' changes of the margin their terms explain, held out.",
    ),
    "option_mass": ("option_mass", "the probability of all options together."),
    r"\bties\b": ("ties", "prompts whose two best options score the same."),
    "within_noise": ("within_noise", "prompts whose choice another batch could change."),
    "loss_rise": ("loss_rise", "the cost: how much worse ordinary text is predicted, in nats a token."),
    "control_least": ("control_least, control_most", "the range of the mean shifts under shuffled labels."),
}


def terms_of(results: Collection[Result]) -> dict[str, tuple[str, str]]:
    """Those whose meaning depends on how some results were made, and then all others."""
    attrs = next(iter(results)).attrs
    margin = [f"{MARGINS[Record(attrs).answers]}."]
    target = Record(attrs).target
    margin.append(
        f"Here it follows {target} in place of the answer."
        if target
        else "Without an answer, it follows the final choice."
    )
    if attrs.get("competitor", "strongest") != "strongest":
        margin.append(f"Here the competitor is chosen by the rule “{attrs['competitor']}”.")
    if attrs.get("normalize"):
        margin.append(f"Scores are divided by the choices' {attrs['normalize']}.")
    if attrs.get("calibrate"):
        margin.append("Scores are calibrated, so their unit is a standard deviation.")
    tails = dict.fromkeys(str(own.attrs.get("tail") or default_tail(own.sizes.get("layer", 1))) for own in results)
    outcome = (
        "The target leads if the final margin is above 0, and else it trails"
        if target
        else "It is correct if its final margin is above 0"
    )
    return {
        "margin|supports the answer": ("margin", " ".join(margin)),
        "commit|floor|[Rr]egimes? |stable_": (
            "commits",
            f"a prompt commits at the first layer from which its margin keeps its final sign, and stays at least "
            f"{attrs.get('floor', FLOOR)}, the floor, from 0.",
        ),
        "[Rr]egimes? |stable_": (
            "regime",
            f"a prompt is stable if it has committed over the tail, the last {' or '.join(tails)} layers. {outcome}.",
        ),
    } | TERMS


def explained(
    known: set[tuple[str, str]], block: str, terms: dict[str, tuple[str, str]], is_folded: bool = False
) -> Markup:
    """A block of the page, and the terms that are new in it. They become `known`, unless it is folded away."""
    text = re.sub(r"<[^>]*>", " ", block)
    new = [own for pattern, own in terms.items() if own not in known and re.search(pattern, text)]
    if not is_folded:
        known.update(new)
    items = Markup("").join(Markup("<li><dfn>{}</dfn>: {}</li>").format(*term) for term in new)
    return Markup(block) + (Markup('<ul class="note terms">{}</ul>').format(items) if new else "")

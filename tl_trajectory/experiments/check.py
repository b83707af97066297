"""`check`: what a model supports."""

from pathlib import Path

import pandas as pd

from ..engine.runner import Runner
from ..engine.selfcheck import check_edges, checked
from ..engine.stepping import check_cache
from ..models.loading.load_model import ModelOrName, load_model
from ..models.network import Network, Stack, taking_turns
from ..models.wiring.experts import NO_EXPERTS


@taking_turns
def check(model: ModelOrName, *, stack: Stack | None = None) -> pd.DataFrame:
    """What a model supports, and the reason for anything that it does not.

    Every model passes this check before its first use, and a failure turns off only its own
    feature. The table's ``attrs`` describe the model and give the measured margin noise.

    Example:
        >>> bool(tlt.check(model).loc["decomposition", "supported"])
        True
    """
    net = Network(load_model(model) if isinstance(model, str | Path) else model, stack)
    wiring = checked(net)
    check_edges(net, wiring)
    if net.stack == "decoder":
        check_cache(Runner(net, wiring))
    problems = {feature: reason for feature, reason in wiring.problems.items() if reason != NO_EXPERTS}
    reasons = list(problems.values())
    features = pd.Index(list(problems), name="feature")
    experts = wiring.sites.of("experts")
    table = pd.DataFrame({"supported": [not reason for reason in reasons], "reason": reasons}, index=features)
    table.attrs = {
        "model": net.name,
        "kind": net.kind,
        "stack": net.stack,
        "layers": net.n_layers,
        "blocks": wiring.block or "unknown",
        "mixers": ", ".join(dict.fromkeys(wiring.mixers)) or "unknown",
        "experts": wiring.problems["expert edits"]
        or f"{wiring.experts_a_token} of {experts[0].shape[0]} a token, in {len(experts)} blocks",
        "context": net.context or "unlimited",
        "noise": wiring.noise,
    }
    return table

"""The second half of the self-check, which compares each shortcut with the plain layout."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..edits.plan import Job, Plan
from ..models.attention import packing_limit
from ..models.head import Head
from ..models.hooks import paused
from ..models.loading import load_model
from ..models.network import Network, taking_turns
from ..models.tokens import Encoded
from ..models.wiring import CheckFailed, Wiring, expect_equal, probe_ids, wiring_of
from ..prompts.prompt import Prompt
from .passes import Read, Request, Runner


def outputs(runner: Runner, jobs: Sequence[Job], variants: Sequence[Sequence[int]] = ()) -> Tensor:
    """Every block's output over (job, layer, d); with variants, the last block's under each."""
    n = runner.plan.net.n_layers
    request = Request({"output": Read("hook_resid_post", [n - 1] if variants else range(n))}, variants)
    found: dict[int, Tensor] = {}
    for indices, captured in runner.run(jobs, request):
        found.update(zip(indices, torch.cat([part["output"] for part in captured], 1), strict=True))
    return torch.stack([found[i] for i in range(len(jobs))])


def checked(net: Network) -> Wiring:
    """The whole self-check of a model, which runs once."""
    wiring = wiring_of(net)
    if "packed layout" not in wiring.problems:
        with paused(net.modules):
            _check_layouts(net, wiring)
    return wiring


def _check_layouts(net: Network, wiring: Wiring) -> None:
    n = int(min(8, packing_limit(net), net.context or 8))
    first = probe_ids(net, n).numpy()
    rows = (first, np.r_[first[: n // 2], probe_ids(net, n - n // 2 - 1, seed=1).numpy()])
    jobs = [
        Job(Encoded(Prompt("probe", id="self-check"), ids, 0 if net.single_step else len(ids) - 1, {})) for ids in rows
    ]
    plain = Runner(Plan(net, wiring, None))  # type: ignore[arg-type]  # these jobs are already tokenised
    alone = outputs(replace(plain, most=1), jobs)

    def same(runner: Runner, otherwise: str) -> None:
        found = outputs(runner, jobs)
        expect_equal(net, found, alone, otherwise)
        if wiring.supports("readout"):
            wiring.noise = max(wiring.noise, _margin_noise(Head.of(net), found, alone))

    def shortcuts() -> None:
        skips = [[0], [net.n_layers // 2]]
        found, wanted = (outputs(replace(plain, layout=name), jobs[:1], skips) for name in ("bucketed", "plain"))
        expect_equal(net, found, wanted, "leaving out a block differs from undoing it")

    def packed(thin: bool) -> None:
        if not net.causal:
            raise CheckFailed("its tokens also see those after them")
        if not net.is_bridge:
            raise CheckFailed("HookedTransformer takes no position ids")
        if net.model.cfg.positional_embedding_type not in ("rotary", "standard") or not net.has("attn.hook_z"):
            raise CheckFailed("it has ALiBi, relative positions or recurrent layers")
        same(replace(plain, layout="packed", thin=thin), "a prefix tree differs from plain rows")

    def hollow() -> None:
        runner = replace(plain, layout="packed", thin=wiring.supports("thin last block"), hollow=True)
        try:
            same(runner, "it differs from plain rows when its own attention is left out")
        except (RuntimeError, ZeroDivisionError) as error:
            raise CheckFailed("its own attention must also run, which costs a little time") from error

    wiring.attempt("padding", lambda: same(plain, "a padded row differs from the prompt alone"))
    wiring.attempt("block shortcuts", shortcuts, needs=["stream edits"])
    wiring.attempt("thin last block", lambda: packed(True), needs=["block shortcuts"])
    if wiring.supports("thin last block"):
        wiring.problems["packed layout"] = ""
    else:
        wiring.attempt("packed layout", lambda: packed(False), needs=["block shortcuts"])
    wiring.attempt("attention shortcut", hollow, needs=["packed layout"])


def _margin_noise(head: Head, first: Tensor, second: Tensor) -> float:
    """Ten times the 95th percentile of how far a margin moves; real prompts are longer, and move more."""
    rows = head.rows(torch.arange(min(256, len(head.weight)), device=head.weight.device))
    moved = (head.features(first) - head.features(second)) @ rows.T
    return 10 * float(moved.diff(dim=-1).abs().float().cpu().quantile(0.95))


@taking_turns
def check(model: Any, *, stack: str | None = None) -> pd.DataFrame:
    """What a model supports, and the reason for anything that it does not.

    Every model passes this check before its first use, and a failure turns off only its own
    feature. The table's ``attrs`` describe the model and give the measured margin noise.

    Example:
        >>> bool(tlt.check(model).loc["decomposition", "supported"])
        True
    """
    net = Network(load_model(model) if isinstance(model, str | Path) else model, stack)
    wiring = checked(net)
    table = pd.DataFrame(
        {"supported": [not reason for reason in wiring.problems.values()], "reason": list(wiring.problems.values())},
        index=pd.Index(list(wiring.problems), name="feature"),
    )
    table.attrs = {"model": net.name, "kind": net.kind, "stack": net.stack, "layers": net.n_layers}
    table.attrs |= {"blocks": wiring.block or "unknown", "context": net.context or "unlimited", "noise": wiring.noise}
    return table

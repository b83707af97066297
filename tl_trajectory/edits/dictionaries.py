"""What every call does for its dictionaries: feeding the BOS token of their training, and checking their fit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.jobs import Job
from ..engine.recording import record
from ..engine.runner import Runner
from ..errors import TrajectoryError, warn
from ..models.network import Network
from ..models.text.tokens import Encoded, Encoder
from ..models.wiring.sites import Site
from ..work.settings import Settings
from .features import Features, feeds_bos
from .plan import Scope
from .units import sites_of

N_TOKENS = 2048
POOR = 0.5


def dictionaries_in(uses: Iterable[object]) -> list[Features]:
    """Those among some components and edits, once each."""
    components = (use if isinstance(use, Features) else getattr(use, "component", None) for use in uses)
    return list(dict.fromkeys(own for own in components if isinstance(own, Features)))


def encoder_for(net: Network, settings: Settings, dictionaries: Sequence[Features]) -> Encoder:
    """One that feeds a BOS token or none as they were trained, unless the user has chosen."""
    encoder = Encoder(net, settings)
    wanted = {features._wants_bos(encoder) for features in dictionaries} - {None}
    if settings.bos is None and len(wanted) == 1 and feeds_bos(encoder) not in wanted:
        return Encoder(net, replace(settings, bos=wanted.pop()))
    return encoder


def real_sites(site: Site, width: int) -> tuple[Site, Site]:
    """What the features of a site are made from, and what they stand for."""
    point = site.derived
    written = Site(point.component, site.layer, point.writes, (width,), point.scale)
    return written if point.reads == point.writes else written._replace(point=point.reads, scale=1.0), written


def examined(
    scope: Scope,
    runner: Runner,
    encoded: Sequence[Encoded],
    dictionaries: Sequence[Features],
    tokens: Tensor | None = None,
) -> dict[str, Any]:
    """Check each on these prompts, or on the user's own `tokens` of them, and give what a result records.

    That is the variance that the first explains, and how any was carried over from another model.
    """
    if not dictionaries:
        return {}
    bos = scope.encoder.tokenizer.bos_token_id
    if tokens is None:
        has_bos = all(own.ids[0] == bos for own in encoded)
    else:
        has_bos = all(bos in row for row in tokens.tolist())
    shares = []
    origins = []
    for features in dictionaries:
        (site,) = sites_of(scope, features, None)
        origins.append(features._transfer(scope.encoder, site.derived.reads, has_bos))
        shares.append(_variance_explained(runner, encoded, site))
        if shares[-1] < POOR:
            warn(
                f"{features} explains only {shares[-1]:.0%} of the variance on this text. Check its model and its site."
            )
    transfer = " ".join(dict.fromkeys(filter(None, origins)))
    return {"variance_explained": shares[0]} | ({"transfer": transfer} if transfer else {})


def _variance_explained(runner: Runner, encoded: Sequence[Encoded], site: Site) -> float:
    """On unedited passes of a sample of the prompts, without first tokens, which would be nearly all of it."""
    net = runner.net
    order = np.random.default_rng(0).permutation(len(encoded))
    lengths = [net.n_positions(len(own.ids)) for own in encoded]
    rows = order[: 1 + np.searchsorted(np.cumsum(np.take(lengths, order)), N_TOKENS)]
    jobs = [Job(encoded[row].ids, range(min(1, lengths[row] - 1), min(lengths[row], N_TOKENS))) for row in rows]
    recorded = record(runner, jobs, [(own,) for own in real_sites(site, net.model.cfg.d_model)])
    read, written = (torch.cat([stacks[number][0] for stacks in recorded]).to(net.device) for number in range(2))
    written = written.float()
    coder = site.derived.coder
    with torch.no_grad():
        error = written - coder.reconstruct(read, coder.encode(read)).to(written)
    # A shift of all of a token's numbers changes nothing after a layer norm, and some dictionaries leave it out.
    error, spread = (own - own.mean(-1, keepdim=True) for own in (error, written - written.mean(0)))
    return float(1 - error.square().sum() / spread.square().sum()) if spread.any() else float("nan")


def gradient_guard(scope: Scope, features: Features) -> tuple[str, Callable[..., Tensor]]:
    """A hook that changes nothing, and fails a backward pass to the encoder's weights."""
    (site,) = sites_of(scope, features, None)

    def refuse(gradient: Tensor) -> None:
        raise TrajectoryError(
            "The source's features were recorded once, so the gradient to the dictionary's encoder would miss their "
            "part. Freeze the encoder with requires_grad_(False), or encode the source in a hook of your own."
        )

    def guard(activation: Tensor, hook: object) -> Tensor:
        zero = site.derived.coder.encode(activation.detach()[:1, :1])[:0].sum()
        if zero.requires_grad:
            zero.register_hook(refuse)
        return activation + zero.to(activation)

    return site.derived.writes, guard

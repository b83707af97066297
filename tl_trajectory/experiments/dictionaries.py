"""How well a dictionary fits the prompts on which it is used."""

import numpy as np
import torch

from ..edits.features import Features
from ..edits.units import sites_of
from ..engine.jobs import Job
from ..engine.recording import record
from ..errors import warn
from ..readout.features import real_sites
from .session import Session

N_TOKENS = 2048
POOR = 0.5


def variance_explained(session: Session, features: Features) -> float:
    """On unedited passes of a sample of the prompts.

    First tokens are left out, since they would be nearly all of it.
    """
    net = session.net
    order = np.random.default_rng(0).permutation(len(session.encoded))
    lengths = [net.n_positions(length) for length in session.lengths()]
    rows = order[: 1 + np.searchsorted(np.cumsum(np.take(lengths, order)), N_TOKENS)]
    jobs = [Job(session.encoded[row].ids, range(min(1, lengths[row] - 1), min(lengths[row], N_TOKENS))) for row in rows]
    (site,) = sites_of(session.scene, features, None)
    recorded = record(session.runner, jobs, [(own,) for own in real_sites(site, net.model.cfg.d_model)])
    read, written = (torch.cat([stacks[number][0] for stacks in recorded]) for number in range(2))
    with torch.no_grad():
        error = written.float() - features.decode(read, features.encode(read)).to("cpu", torch.float32)
    # A shift of all of a token's numbers changes nothing after a layer norm, and some dictionaries leave it out.
    error, spread = (own - own.mean(-1, keepdim=True) for own in (error, written.float() - written.float().mean(0)))
    share = float(1 - error.square().sum() / spread.square().sum()) if spread.any() else float("nan")
    if share < POOR:
        warn(f"{features} explains only {share:.0%} of the variance on these prompts. Check its model and its site.")
    return share

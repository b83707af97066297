"""The floor of a result: the mean shift that rounding alone can give, in its own metric."""

import numpy as np
import torch

from ..engine.jobs import Effects, Patch
from ..readout.metrics import Metric
from ..results.schema import NOTICEABLE
from ..stats.intervals import mean_spread
from .measuring import Change, Round
from .session import Session

FEWEST_PROMPTS = 4  # where rounding is far below any effect
MOST_PROMPTS = 64
STEP = 1 / 3  # of the dtype's precision, which moves about a third of the numbers to their neighbours


def rounding_floor(session: Session, metric: Metric) -> float:
    """The size of the mean move plus two standard errors, when some prompts' inputs are moved by a rounding step.

    After that step every later number rounds anew, as it does in another batch or under a patch that cannot matter.
    """
    net = session.net
    sites = session.scope.wiring.sites
    is_precise = session.noise < NOTICEABLE and net.dtype.itemsize >= 4
    n_prompts = len(session.encoded)
    rows = np.unique(np.linspace(0, n_prompts - 1, FEWEST_PROMPTS if is_precise else MOST_PROMPTS).round().astype(int))
    encoded = session.rows(rows)
    inputs = sites.of("embedding") or (sites.at("input", 0),)
    share = STEP * torch.finfo(net.dtype).eps
    patches = [Patch(inputs, range(net.n_positions(len(own.ids))), share=share, key="a step") for own in encoded]
    changes = [Change(row, [Effects((patch,))]) for row, patch in enumerate(patches)]
    moves = Round.of(session, metric, rows).measure(changes).shift
    mean, spread = mean_spread(moves)
    error = abs(mean) if np.isnan(spread.error) else spread.error
    return float(np.nan_to_num(abs(mean) + 2 * error))

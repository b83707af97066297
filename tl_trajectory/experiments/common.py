"""What the experiments share."""

from collections.abc import Sequence

import numpy as np

from ..edits.plan import Job
from ..engine.session import Session
from ..errors import TrajectoryError
from ..prompts.prompt import Prompt
from ..results.schema import Array
from ..work.tasks import Tick


def require_options(prompts: Sequence[Prompt], what: str) -> None:
    """Refuse prompts that have no margin."""
    if bare := [prompt for prompt in prompts if not prompt.options]:
        raise TrajectoryError(f"{bare[0].name} has no options, so {what} has no margin to follow.")


def final_scores(session: Session, jobs: Sequence[Job], n_prompts: int, tick: Tick) -> Array:
    """The last layer's scores over (job, option), in each prompt's own order. The jobs are those of `n_prompts`."""
    found = np.full((len(jobs), max(len(job.encoded.prompt.options) for job in jobs)), np.nan)
    for indices, (captured,) in session.run(jobs, session.final_request()):
        scores = session.option_table(jobs[i] for i in indices).scores(session.final_features(captured))
        found[indices, : scores.shape[-1]] = scores[:, 0].cpu().numpy()
        tick(len(indices) * n_prompts / len(jobs))
    return found

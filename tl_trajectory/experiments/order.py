"""Whether a choice is about an option's text or about its place."""

from typing import Any

import numpy as np
import xarray as xr

from ..analysis.margins import Contest, best
from ..analysis.order import ORDER_CONTROL
from ..analysis.regimes import FLOOR, checked_tail, settle
from ..edits.plan import Job
from ..engine.options import Options
from ..engine.passes import Read, Request
from ..engine.running import run_task
from ..engine.scores import by_label
from ..engine.session import Session
from ..prompts.prompt import Prompts, as_prompts
from ..prompts.spans import rotate_options
from ..results.schema import Array, Variables
from ..work.tasks import Outline, Task, Tick
from .common import require_options


def order_control(
    model: Any, prompts: Prompts, *, tail: int | None = None, floor: float = FLOOR, seed: int = 0, **options: Any
) -> xr.Dataset:
    """Rotate each question's options through every place, and see whether the choice and the regime stay.

    Over (prompt, rotation): `choice`, as the label that the chosen text has unrotated, `regime`,
    and the final `rotated_margin`.
    `same_choice_share` is the share of rotations that keep the choice, and `same_choice_always` the
    share of prompts for which all do; likewise for the regime. `label_preference`, over (layer,
    option), is how often each label leads; a model without a preference gives equal shares.

    Args:
        model: See `trace`.
        prompts: Multiple-choice prompts.
        tail: See `stability`.
        floor: See `stability`.
        seed: For the intervals.
        **options: See `trace`.

    Example:
        >>> order = tlt.order_control(model, prompts[:4])
        >>> order.choice.shape
        (4, 4)
    """
    settings, given = Options.of(options), as_prompts(prompts)
    require_options(given, "order_control")
    for prompt in given:
        rotate_options(prompt, 0)

    def build(model: Any) -> Task:
        session = Session(model, given, settings)
        n_layers, counts = session.net.n_layers, np.array([len(prompt.options) for prompt in session.prompts])
        used_tail = checked_tail(n_layers, tail, floor)
        frame = session.frame("order_control", ORDER_CONTROL.variables, tail=used_tail, floor=floor, seed=seed)
        frame = frame.assign_coords(rotation=np.arange(counts.max()), layer=np.arange(n_layers))
        request = Request({"output": Read("hook_resid_post", range(n_layers))})

        def compute(rows: Array, tick: Tick) -> Variables:
            owner, steps = np.nonzero(np.arange(counts.max()) < counts[rows, None])
            rotated = [
                rotate_options(session.prompts[rows[i]], step) for i, step in zip(owner, steps.tolist(), strict=True)
            ]
            jobs = [Job(session.encoder.encode(prompt)) for prompt in rotated]
            score = np.full((len(jobs), n_layers, counts.max()), np.nan)
            for indices, (captured,) in session.run(jobs, request):
                found = session.option_table(jobs[i] for i in indices).scores(session.head.features(captured["output"]))
                score[indices, :, : found.shape[-1]] = found.cpu().numpy()
                tick(len(indices) * len(rows) / len(jobs))
            rank = np.where(np.isnan(score[:, 0]), -1, np.arange(counts.max()))
            contest = Contest(score, rank, np.array([p.options.index(p.answer) if p.answer else -1 for p in rotated]))
            choice, regime = np.full((2, len(rows), counts.max()), "", object)
            choice[owner, steps] = [
                p.options[i % len(p.options)] for p, i in zip(rotated, contest.choice - steps, strict=True)
            ]
            answered = np.array([prompt.answer is not None for prompt in rotated])
            regime[owner, steps] = settle(contest.margin(score), answered, used_tail, floor)["regime"]
            leads = np.zeros((len(rows), *score.shape[1:]))
            np.add.at(leads, owner, np.eye(counts.max())[best(score, rank)])
            share = by_label(leads / counts[rows, None, None], frame["option_rank"].values[rows])
            final_margin = np.full(choice.shape, np.nan)
            final_margin[owner, steps] = contest.margin(score)[:, -1]
            dims = ("prompt", "rotation")
            return {
                "rotated_margin": (dims, final_margin),
                "choice": (dims, choice),
                "regime": (dims, regime),
                "lead_share": (("prompt", "layer", "option"), share),
            }

        size = int(counts.max()) * 100 + 8 * n_layers * len(session.groups)
        return Task(Outline(frame, session.order(), session.lengths() * counts, size), compute)

    return run_task(model, settings, build)

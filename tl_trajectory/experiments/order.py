"""Whether a choice is about an option's text or about its place."""

from typing import Unpack

import numpy as np
import xarray as xr

from ..analysis.margins import Contest, answer_places, best
from ..analysis.order import ORDER_CONTROL
from ..analysis.regimes import FLOOR, checked_tail, settle
from ..edits.base import Edits, as_edits
from ..models.loading import Model, ModelOrName
from ..prompts.prompt import Prompt, Prompts, as_prompts
from ..prompts.spans import rotate_options
from ..readout.sheets import ScoreSheet, share_of
from ..results.schema import Array, Variables, by_label
from ..work.tasks import Outline, Task, Tick
from .frames import frame_of
from .running import run_task
from .session import open_session, require_options
from .settings import Options, Settings


def order_control(
    model: ModelOrName,
    prompts: Prompts,
    *,
    tail: int | None = None,
    floor: float = FLOOR,
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[Options],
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
        edits: Applied in every rotation.
        **options: See `trace`.

    Example:
        >>> order = tlt.order_control(model, prompts[:4])
        >>> order.choice.shape
        (4, 4)
    """
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    settings = Settings.of(options, prompts)
    require_options(prompts, "order_control")
    for prompt in prompts:
        rotate_options(prompt, 0)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits)
        n_layers = session.net.n_layers
        counts = np.array([len(prompt.options) for prompt in session.prompts])
        used_tail = checked_tail(n_layers, tail, floor)
        frame = frame_of(session, "order_control", ORDER_CONTROL.variables, tail=used_tail, floor=floor, seed=seed)
        frame = frame.assign_coords(rotation=np.arange(counts.max()), layer=np.arange(n_layers))

        def compute(rows: Array, tick: Tick) -> Variables:
            is_rotation = np.arange(counts.max()) < counts[rows, None]
            rotated = [rotate_options(session.prompts[row], steps) for row in rows for steps in range(counts[row])]
            parts = session.parts([session.scene.encoder.encode(session.plan.rewrite(prompt)) for prompt in rotated])
            outputs = session.scene.wiring.sites.of("output")
            sheet = ScoreSheet(session.scorer, parts, outputs, share_of(tick, len(rows), len(parts)))
            session.runner.run([part.job for part in parts], sheet.reading)
            rank = frame["option_rank"].values[rows]
            return _by_rotation(rotated, sheet.scores, is_rotation, rank, used_tail, floor)

        size = int(counts.max()) * 100 + 8 * n_layers * frame.sizes["option"]
        return Task(Outline(frame, session.order(), session.lengths() * counts, size), compute)

    return run_task(model, settings, build)


def _by_rotation(
    rotated: list[Prompt], score: Array, is_rotation: Array, rank: Array, tail: int, floor: float
) -> Variables:
    """`rotated` and `score` hold the true entries of `is_rotation`, which is over (prompt, rotation)."""
    owner, steps = np.nonzero(is_rotation)
    answers = answer_places(rotated)
    contest = Contest.in_own_order(score, answers)
    margin = contest.margin(score)
    choice, regime = np.full((2, *is_rotation.shape), "", object)
    unrotated = zip(rotated, contest.choice - steps, strict=True)
    choice[is_rotation] = [prompt.options[place % len(prompt.options)] for prompt, place in unrotated]
    regime[is_rotation] = settle(margin, answers >= 0, tail, floor)["regime"]
    final_margin = np.full(is_rotation.shape, np.nan)
    final_margin[is_rotation] = margin[:, -1]
    leads = np.zeros((len(is_rotation), *score.shape[1:]))
    np.add.at(leads, owner, np.eye(score.shape[-1])[best(score, contest.rank)])
    dims = ("prompt", "rotation")
    return {
        "rotated_margin": (dims, final_margin),
        "choice": (dims, choice),
        "regime": (dims, regime),
        "lead_share": (("prompt", "layer", "option"), by_label(leads / is_rotation.sum(1)[:, None, None], rank)),
    }

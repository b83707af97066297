"""Whether a choice is about an option's text or about its place."""

from typing import Unpack

import numpy as np
import xarray as xr

from ...analysis.causal.order_control import AVERAGED, ORDER_CONTROL
from ...analysis.decisions.contest import Contest, answer_places, best
from ...analysis.decisions.regimes import FLOOR, checked_tail, settle
from ...edits.base import Edits, as_edits
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...prompts.spans import rotate_options
from ...readout.runs import Readout, RunSheet
from ...readout.stages import Stages
from ...results.schema import Array, Variables, by_label, objects, over
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick, share_of
from ..frames import frame_of
from ..running import run_task
from ..session import open_session, require_options


@takes_options
def order_control(
    model: ModelOrName,
    prompts: Prompts,
    *,
    tail: int | None = None,
    floor: float = FLOOR,
    edits: Edits = (),
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Rotate each question's options through every place, and see whether the choice and the regime stay.

    Over (prompt, rotation): `choice`, as the label that the chosen text has unrotated, `regime`,
    and the final `rotated_margin`.
    `same_choice_share` is the share of rotations that keep the choice, and `same_choice_always` the
    share of prompts for which all do; likewise for the regime. `label_preference`, over (layer,
    option), is how often each label leads; a model without a preference gives equal shares.

    ``margins(result)`` gives a run of each option text's score averaged over all rotations. No label is favoured in it,
    so its regimes and terms are about the answers.

    Args:
        model: See `trace`.
        prompts: Multiple-choice prompts.
        tail: See `stability`.
        floor: See `stability`.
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
        frame = frame_of(session, "order_control", ORDER_CONTROL.variables, tail=used_tail, floor=floor)
        frame = frame.assign_coords(rotation=np.arange(counts.max()), layer=np.arange(n_layers))
        wiring = session.scope.wiring
        stages = None
        if wiring.branches:
            stages = Stages.of(session.net, wiring, session.scorer.lens, session.stream_is_edited, session.plan.skipped)
            frame = frame.assign_coords(stage=objects(stages.names))
        readout = Readout(wiring.sites, session.scorer, stages, [], None, False)

        def compute(rows: Array, tick: Tick) -> Variables:
            is_rotation = np.arange(counts.max()) < counts[rows, None]
            rotated = [rotate_options(session.prompts[row], steps) for row in rows for steps in range(counts[row])]
            parts = session.parts([session.scope.encoder.encode(session.plan.rewrite(prompt)) for prompt in rotated])
            sheet = RunSheet(readout, parts, share_of(tick, len(rows), len(parts)))
            session.runner.run([part.job for part in parts], sheet.reading)
            rank = frame["option_rank"].values[rows]
            variables = _by_rotation(rotated, sheet.measured["score"][1], is_rotation, rank, used_tail, floor)
            for stored, name in AVERAGED.items():
                if name in sheet.measured:
                    dims, scores = sheet.measured[name]
                    variables[stored] = (dims, by_label(_averaged(scores, counts[rows]), rank))
            return variables

        size = int(counts.max()) * 100 + 4 * n_layers * frame.sizes["option"] * (3 + frame.sizes.get("stage", 0))
        return Task(Outline(frame, session.order(), session.lengths() * counts, size), compute)

    return run_task(model, settings, build)


def _averaged(scores: Array, counts: Array) -> Array:
    """Each text's mean score over its prompt's rotations, which are consecutive rows."""
    averaged = np.full((len(counts), *scores.shape[1:]), np.nan, np.float32)
    for row, rotations in enumerate(np.split(scores, np.cumsum(counts)[:-1])):
        n = len(rotations)
        unrotated = [np.roll(rotated[..., :n], -steps, -1) for steps, rotated in enumerate(rotations)]
        averaged[row, ..., :n] = np.mean(unrotated, 0, dtype=float)
    return averaged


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
    lead_share = by_label(leads / is_rotation.sum(1)[:, None, None], rank)
    by_rotation = over(("prompt", "rotation"), rotated_margin=final_margin, choice=choice, regime=regime)
    return by_rotation | over(("prompt", "layer", "option"), lead_share=lead_share)

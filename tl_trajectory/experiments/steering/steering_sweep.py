"""`steering_sweep`: a direction's effect and its cost, by layer and dose."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
import xarray as xr

from ...analysis.causal.steering import CELLS, STEERING_SWEEP, direction_at, verdict_variables
from ...analysis.decisions.contest import Contest
from ...edits.base import plan_of
from ...edits.directions import Steer, require_own_direction
from ...edits.plan import Plan
from ...edits.positions import Position, as_position
from ...errors import TrajectoryError, check_count, check_number, refuse_mapping
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import without_answer
from ...prompts.samples import sample_prompts
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...readout.sheets import final_scores, share_of
from ...results.schema import Array, Layers, Variables, fill, objects, resolve_layers, with_variables
from ...results.selection import require
from ...results.storage.folder import RunFolder
from ...stats.independence import group_numbers, held_out
from ...stats.intervals import mean_interval, with_bounds
from ...work.settings import FOR_SEARCHES, Settings, takes_options
from ...work.stages import Stages
from ...work.tasks import Outline, Task, Tick
from ..baselines import refuse_other_work
from ..frames import frame_of
from ..running import run_task
from ..session import Session, open_session
from .costs import cost_rows, costs
from .generate import Decoder, open_to_write, write

DEPTHS = (0.3, 0.5, 0.7)
CHANGES_AT_ONCE = 8192


@takes_options(FOR_SEARCHES)
def steering_sweep(
    model: ModelOrName,
    prompts: Prompts,
    direction: xr.Dataset,
    *,
    layers: Layers | None = None,
    doses: Iterable[float] = (-4, -3, -2, -1, 1, 2, 3, 4),
    metric: MetricName | MetricFunction = "margin",
    steer_at: Position = "decision",
    texts: Prompts | None = None,
    max_cost: float = 0.5,
    n_examples: int = 2,
    max_new_tokens: int = 24,
    seed: int = 0,
    **options: object,
) -> xr.Dataset:
    """Add a direction at each layer and dose, and measure its effect, its cost, and what the model then writes.

    Over (layer, dose), with intervals: `mean_shift` of the metric, and `flip_share` of the choices; `loss_rise` and
    `kl` on ordinary text, in nats a token. `control_least` and `control_most` bound the mean shifts of the directions
    from shuffled labels. `completion` is over (example, layer, dose).

    Half of the prompts' groups choose the `best_layer` and `best_dose`, and the others give its `best_shift`. Each
    control is as long as the direction, and chooses for itself in the same way. The effect `is_finding` only if it
    exceeds all of theirs, costs at most `max_cost`, and the `direction_length` at that layer exceeds the
    `shuffled_length`, which chance reaches. With a direction from few groups, it must exceed theirs by the
    `control_factor`.

    Args:
        model: A decoder; see `trace`.
        prompts: Those that are steered. They should not be the ones that gave the direction.
        direction: From `find_direction`.
        layers: The blocks after which it is added, one at a time. By default three, about the middle.
        doses: In units of the direction, which is the difference of the two sets' means. A dose of 0 is added.
        metric: See `patch_sweep`.
        steer_at: Where it is added; any position of `Ablate`.
        texts: Ordinary text, of which at most 16 rows of 64 tokens are drawn. By default the built-in sample
            ``"prose"``.
        max_cost: The largest `loss_rise` that the best layer and dose may have.
        n_examples: So many prompts are also continued.
        max_new_tokens: The length of those completions.
        seed: For the halves and the rows of text.
        **options: See `trace`.

    Example:
        >>> glad = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment")
        >>> sweep = tlt.steering_sweep(model, prompts[:4], glad, layers=[1], doses=[-2, 2], max_new_tokens=4)
    """
    direction = require(direction, "direction", "control_direction", kind="direction")
    if not direction.sizes.get("control"):
        raise TrajectoryError("The direction has lost its dimension `control`. Pass it with all of its controls.")
    refuse_mapping("doses", doses, "one number or a list of them")
    all_doses = [0.0, *(doses if isinstance(doses, Iterable) else [doses])]
    for dose in all_doses:
        check_number("doses", dose)
    all_doses = sorted(set(map(float, all_doses)))
    if len(all_doses) < 2:
        raise TrajectoryError("doses= has no dose but 0, so nothing would be steered.")
    check_number("max_cost", max_cost)
    check_count("n_examples", n_examples, 0)
    check_count("max_new_tokens", max_new_tokens)
    check_count("seed", seed, 0)
    position = as_position(steer_at, "steer_at")
    prompts = as_prompts(prompts)
    measure = Metric.of(metric, prompts)
    prose = sample_prompts("prose") if texts is None else as_prompts(texts)
    settings = Settings.of(options, prompts, FOR_SEARCHES)
    folder = None if settings.out is None else RunFolder(settings.out)
    if folder:
        refuse_other_work(folder, STEERING_SWEEP.name, settings.overwrite)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings)
        net = session.net
        if not net.causal:
            raise TrajectoryError(f"{net.name} is no decoder, so ordinary text has no loss. Use trace with Steer.")
        require_own_direction(direction, net)
        chosen = resolve_layers(
            [int(depth * net.n_layers) for depth in DEPTHS] if layers is None else layers, net.n_layers
        )
        cells = list(product(chosen, all_doses))
        at_layers = direction_at(direction, chosen)
        controls = at_layers["control_direction"].transpose("control", ...).values
        vectors = np.stack([at_layers["direction"].values, *controls])
        steers = [
            Steer(own[chosen.index(layer)], layer, dose, position=position) for own in vectors for layer, dose in cells
        ]
        plans = [plan_of([steer], session.scene) for steer in steers]
        plans[0].validate(session.encoded)
        recorded = {
            "metric": measure.name,
            "steers": digest(list(map(repr, steers))),
            "texts": digest([own.text for own in prose]),
            "max_cost": max_cost,
            "max_new_tokens": max_new_tokens,
            "n_examples": n_examples,
            "seed": seed,
        }
        frame = frame_of(session, STEERING_SWEEP.name, STEERING_SWEEP.variables, **recorded)
        frame = frame.assign_coords(layer=list(chosen), dose=all_doses)
        shape = (len(chosen), len(all_doses))
        stages = Stages(folder.path / "stages" if folder else None, frame.attrs, settings.overwrite)
        added = [(layer, dose * torch.from_numpy(vectors[0, chosen.index(layer)])) for layer, dose in cells]
        prose_rows, prose_groups = cost_rows(session, prose, seed)
        chooses = held_out(group_numbers(frame), 0.5, seed, [prompt.text for prompt in session.prompts])
        loss, rise, kl = stages("costs", lambda: costs(session, prose_rows, added)).reshape(3, -1, *shape)
        known = verdict_variables(at_layers)
        known |= with_bounds("loss_rise", CELLS, mean_interval(rise, prose_groups))
        known |= with_bounds("kl", CELLS, mean_interval(kl, prose_groups))
        known |= {
            "plain_loss": ((), loss[:, 0, 0].mean()[...]),
            "chooses": (("prompt",), chooses),
        }
        if n_examples:
            written = stages(
                "completions", lambda: _completions(session, steers[: len(cells)], n_examples, max_new_tokens)
            )
            known["completion"] = (("example", *CELLS), written.T.reshape(-1, *shape))
            frame = frame.assign_coords(example=frame["text"].values[:n_examples])

        def compute(rows: Array, tick: Tick) -> Variables:
            variables: Variables = {}
            n_rounds = min(len(rows), 1 + len(rows) * len(plans) // CHANGES_AT_ONCE)
            for places in np.array_split(np.arange(len(rows)), n_rounds):
                shift, flipped = _shifts(session, measure, rows[places], plans, share_of(tick, len(places), 1))
                shift = shift.reshape(len(places), -1, *shape)
                shift[..., all_doses.index(0)] = 0
                own: Variables = {
                    "shift": (("prompt", *CELLS), shift[:, 0]),
                    "control_shift": (("prompt", "control", *CELLS), shift[:, 1:]),
                    "flipped": (("prompt", *CELLS), flipped[:, : len(cells)].reshape(-1, *shape)),
                }
                fill(variables, len(rows), places, own)
            return variables

        outline = Outline(with_variables(frame, known), session.order(), session.lengths() + len(plans), 9 * len(plans))
        return Task(outline, compute)

    return run_task(model, settings, build)


def _shifts(session: Session, metric: Metric, rows: Array, plans: Sequence[Plan], tick: Tick) -> tuple[Array, Array]:
    """Over (prompt, plan): the metric's shift, and whether the choice changes; NaN without options."""
    encoded = session.rows(rows)
    gauge = session.gauge(metric, rows)
    by_plan = [plan.effects(encoded, session.runner) for plan in plans]
    changes = [(row, effects[row]) for row in range(len(rows)) for effects in by_plan]
    before, after = final_scores(session.runner, gauge, session.parts(encoded), changes, tick)
    targets = gauge.targets(before, [own.prompt for own in encoded])
    values = gauge.values(after, targets.repeat(len(plans))).reshape(len(rows), -1)
    earlier, later = (
        Contest.in_own_order(gauge.scores(own)[:, None], np.full(len(own), -1)).choice for own in (before, after)
    )
    flipped = np.where(np.isnan(before[:, :1]), np.nan, later.reshape(len(rows), -1) != earlier[:, None])
    return values - gauge.values(before, targets)[:, None], flipped


def _completions(session: Session, steers: Sequence[Steer], n_examples: int, most: int) -> Array:
    """Over (steer, example)."""
    examples = list(map(without_answer, session.prompts[:n_examples]))
    writing = open_to_write(session.net.model, examples, replace(session.settings, option_tokens=None), (), most)
    written = write(writing, writing.encoded, [plan_of([steer], writing.scene) for steer in steers], most)
    decoder = Decoder(writing)
    return objects(decoder.completion(own.ids) for own in written).reshape(len(steers), -1)

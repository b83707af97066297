"""`steering_sweep`: a direction's effect and its cost, by layer and dose."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Unpack

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike

from ...analysis.causal.steering import CELLS, STEERING_SWEEP, direction_at, verdict_variables
from ...edits.base import plan_of
from ...edits.directions import Steer, require_own_direction
from ...edits.plan import Plan
from ...edits.positions import Position, as_position
from ...errors import TrajectoryError, check_count, check_number, check_seed, refuse_mapping, warn
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import without_answer
from ...prompts.samples import sample_prompts
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...results.record import Record
from ...results.schema import Array, Layers, Variables, as_integers, objects, over, resolve_layers, with_variables
from ...results.selection import require
from ...stats.independence import count, group_numbers, groups_of_prompts, held_out
from ...stats.intervals import mean_interval, with_bounds
from ...work.options import PoolingOptions
from ...work.phases import phase_frame
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..measuring import Measured, Round, measured_frame, sweep_task
from ..running import working
from ..session import Session, open_session
from .costs import cost_task, open_prose
from .generate import Decoder, open_to_write, write

DEPTHS = (0.3, 0.5, 0.7)
Vectors = torch.Tensor | ArrayLike | Mapping[int, torch.Tensor | ArrayLike]


@takes_options
def steering_sweep(
    model: ModelOrName,
    prompts: Prompts,
    direction: xr.Dataset | Vectors,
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
    **options: Unpack[PoolingOptions],
) -> xr.Dataset:
    """Add a direction at each layer and dose, and measure its effect, its cost, and what the model then writes.

    Over (layer, dose), with intervals: `mean_shift` of the metric, and `flip_share` of the choices; `loss_rise` and
    `kl` on ordinary text, in nats a token. `control_least` and `control_most` bound the mean shifts of the directions
    from shuffled labels. `completion` is over (example, layer, dose).

    Half of the prompts' groups choose the `best_layer` and `best_dose`, and the others give its `best_shift`. Each
    control is as long as the direction, and chooses for itself in the same way. The effect `is_finding` only if it
    exceeds all of theirs, costs at most `max_cost`, and the `direction_length` at that layer exceeds the
    `shuffled_length`, which chance reaches. To exceed theirs, it must be `control_factor` times as large.

    Args:
        model: A decoder; see `trace`.
        prompts: Those that are steered. They should not be the ones that gave the direction.
        direction: From `find_direction`. Or plain vectors, which have no controls and so get no verdict: one for all
            `layers`, one for each of them or for each block, or a dictionary or labelled array by layer.
        layers: The blocks after which it is added, one at a time. By default three, about the middle, or those
            for which there are plain vectors.
        doses: In units of the direction, such as the difference of the two sets' means. A dose of 0 is added.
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
    found = _with_controls(direction) if isinstance(direction, xr.Dataset) else None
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
    check_seed(seed)
    position = as_position(steer_at, "steer_at")
    prompts = as_prompts(prompts)
    measure = Metric.of(metric, prompts)
    prose = sample_prompts("prose") if texts is None else as_prompts(texts)
    settings = Settings.of(options, prompts)

    def prepare(model: Model) -> _Steering:
        session = open_session(model, prompts, settings)
        net = session.net
        if not net.causal:
            raise TrajectoryError(f"{net.name} is no decoder, so ordinary text has no loss. Use trace with Steer.")
        if found is None:
            chosen, vectors = _plain_vectors(direction, layers, net.n_layers)
        else:
            require_own_direction(found, net)
            chosen = resolve_layers(_middle_layers(net.n_layers) if layers is None else layers, net.n_layers)
            at_layers = direction_at(found, chosen)
            controls = at_layers["control_direction"].transpose("control", ...).values
            vectors = np.stack([at_layers["direction"].values, *controls])
        cells = list(product(chosen, all_doses))
        by_layer = [dict(zip(chosen, own, strict=True)) for own in vectors]
        steers = [Steer(own[layer], layer, dose, position=position) for own in by_layer for layer, dose in cells]
        plans = [plan_of([steer], session.scope) for steer in steers]
        plans[0].validate(session.encoded)
        recorded = {
            "steers": digest(list(map(repr, steers))),
            "steered": f"{'a given vector' if found is None else _contrast(found)}, at position {position!r}",
            "texts": digest([own.text for own in prose]),
            "max_cost": max_cost,
            "max_new_tokens": max_new_tokens,
            "n_examples": n_examples,
            "seed": seed,
        }
        frame = measured_frame(session, STEERING_SWEEP, measure, **recorded)
        frame = frame.assign_coords(layer=list(chosen), dose=all_doses)
        if found is not None:
            chooses = held_out(group_numbers(frame), 0.5, seed, [prompt.text for prompt in session.prompts])
            frame = with_variables(frame, verdict_variables(at_layers) | {"chooses": (("prompt",), chooses)})
        return _Steering(session, measure, frame, steers[: len(cells)], plans, open_prose(session, prose, seed))

    with working(model, settings, prepare, STEERING_SWEEP.name) as work:
        costs = work.phase("costs", lambda own: cost_task(own.prose, own.frame, own.steers))
        written = work.phase("examples", _Steering.writing) if n_examples else None
        return work.result(lambda own: own.sweeping(costs, written))


def _with_controls(direction: xr.Dataset) -> xr.Dataset:
    """A result of `find_direction` that is whole. Its doubts become the sweep's."""
    direction = require(direction, "direction", "control_direction", kind="direction")
    if not direction.sizes.get("control"):
        raise TrajectoryError("The direction has lost its dimension `control`. Pass it with all of its controls.")
    for doubt in Record(direction).doubts:
        warn(f"The direction: {doubt}")
    return direction


def _middle_layers(n_layers: int) -> list[int]:
    return sorted({int(depth * n_layers) for depth in DEPTHS})


def _stacked(vectors: Iterable[Any]) -> Array:
    rows = [np.asarray(Steer(own, 0).vector).ravel() for own in vectors]
    if len({len(row) for row in rows}) != 1:
        raise TrajectoryError("direction= needs at least one vector, and all of the stream's width.")
    return np.stack(rows)


def _plain_vectors(vectors: Any, layers: Layers | None, n_layers: int) -> tuple[tuple[int, ...], Array]:
    """The layers in order, and their vectors over (1, layer, hidden). `Steer` checks them, and matches any labels."""
    if isinstance(vectors, Mapping):
        blocks = [resolve_layers(layer, n_layers)[0] for layer in vectors]
        vectors = xr.DataArray(_stacked(vectors.values()), {"layer": blocks}, ("layer", "hidden"))
    elif isinstance(vectors, list | tuple) and vectors and np.ndim(vectors[0]):
        vectors = _stacked(vectors)
    labels = vectors.indexes.get("layer") if isinstance(vectors, xr.DataArray) else None
    n_vectors = np.shape(vectors)[0] if np.ndim(vectors) > 1 else 1
    if layers is None and labels is None and n_vectors not in (1, n_layers):
        raise TrajectoryError(f"direction= has {n_vectors} vectors for {n_layers} blocks. Name theirs in layers=.")
    if layers is None:
        layers = labels.tolist() if labels is not None and len(labels) < n_layers else _middle_layers(n_layers)
    given = [resolve_layers(layer, n_layers)[0] for layer in as_integers("layers", layers)]
    if len(set(given)) < len(given):
        raise TrajectoryError(f"layers={given} names a block twice. Name each once.")
    if labels is None and n_vectors == n_layers != len(given):
        vectors = np.asarray(Steer(vectors, range(n_layers)).vector)[given]
    rows = torch.as_tensor(Steer(vectors, given).vector).expand(len(given), -1).numpy()
    return tuple(sorted(given)), rows[None, np.argsort(given)]


def _contrast(found: xr.Dataset) -> str:
    if "label" not in found.attrs:
        return "the difference of two sets' means"
    return f"the direction toward {found.attrs['label']} “{found.attrs['positive']}”"


@dataclass(frozen=True)
class _Steering:
    """What the phases of a sweep share.

    Attributes:
        steers: The direction in each cell.
        plans: Those of the direction and then of each control, in each cell.
        prose: The rows of ordinary text.
    """

    session: Session
    metric: Metric
    frame: xr.Dataset
    steers: Sequence[Steer]
    plans: Sequence[Plan]
    prose: Session

    def _by_cell(self, values: Array) -> Array:
        """Values over (..., cell), as (..., layer, dose)."""
        return values.reshape(*values.shape[:-1], *(self.frame.sizes[dim] for dim in CELLS))

    def writing(self) -> Task:
        """Its rows are the prompts that are continued."""
        examples = list(map(without_answer, self.session.prompts[: self.frame.attrs["n_examples"]]))
        most = self.frame.attrs["max_new_tokens"]
        settings = replace(self.session.settings, option_tokens=None)
        session = open_to_write(self.session.net.model, examples, settings, (), most)
        plans = [plan_of([steer], session.scope) for steer in self.steers]
        decoder = Decoder(session)

        def compute(rows: Array, tick: Tick, n_tokens: int = most) -> Variables:
            written = write(session, session.rows(rows), plans, n_tokens)
            completion = objects(decoder.completion(own.ids) for own in written).reshape(-1, len(rows))
            top = np.array([own.top_log_probability for own in written]).reshape(-1, len(rows))
            tick(len(rows))
            return over(("prompt", "cell"), completion=completion.T, top_log_probability=top.T)

        frame = phase_frame(self.frame, (own.id for own in session.prompts))
        outline = Outline(frame, session.order(), session.lengths(), 8 * most * len(plans), unit="examples")
        return Task(outline, compute, partial(compute, n_tokens=1))

    def sweeping(self, costs: xr.Dataset, written: xr.Dataset | None) -> Task:
        """The prompts under every plan."""
        groups = groups_of_prompts([row.prompt for row in self.prose.encoded])
        frame = self.frame.assign_attrs(n_texts=count(groups))
        known: Variables = {"plain_loss": ((), costs["loss"].values.mean()[...])}
        for name in ("loss_rise", "kl"):
            by_row = np.where(frame["dose"].values != 0, self._by_cell(costs[name].values), 0)
            known |= with_bounds(name, CELLS, mean_interval(by_row, groups))
        if written is not None:
            known["completion"] = (("example", *CELLS), self._by_cell(written["completion"].values))
            frame = frame.assign_coords(example=frame["text"].values[: written.sizes["prompt"]])
        return sweep_task(self.session, self.metric, with_variables(frame, known), self.plans, self._shifts)

    def _shifts(self, prompts: Round, measured: Measured) -> Variables:
        by_direction = (len(prompts.encoded), -1, len(self.steers))
        is_steered = self.frame["dose"].values != 0
        shift = np.where(is_steered, self._by_cell(measured.shift.reshape(by_direction)), 0)
        flipped = is_steered & self._by_cell(measured.flipped.reshape(by_direction)[:, 0])
        variables: Variables = {"shift": (("prompt", *CELLS), shift[:, 0])}
        if shift.shape[1] > 1:
            variables["control_shift"] = (("prompt", "control", *CELLS), shift[:, 1:])
        return variables | {"flipped": (("prompt", *CELLS), flipped.astype(float))}

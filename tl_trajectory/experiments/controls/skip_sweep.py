"""The first paper's block skipping."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...analysis.causal.skip_sweep import SKIP_SWEEP
from ...analysis.decisions.contest import Contest, answer_places, final_margin
from ...analysis.geometry.aggregate import aggregate
from ...edits.base import Edits, as_edits
from ...engine.jobs import Effects
from ...errors import TrajectoryError, check_choice, check_count, check_seed
from ...lenses.lens import Streams
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...readout.metrics import ROWS_AT_ONCE, Gauge, Metric, MetricFunction, MetricName
from ...readout.scorers import Part, Scores
from ...readout.sheets import final_scores, share_of
from ...readout.vocabulary import token_lead
from ...results.schema import Array, Variables, as_integers, with_variables
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..baselines import traced_first
from ..frames import frame_of
from ..rounding import rounding_floor
from ..running import run_task
from ..session import Session, open_session


@takes_options()
def skip_sweep(
    model: ModelOrName,
    prompts: Prompts,
    width: int = 4,
    *,
    windows: Literal["all", "paper"] | Iterable[int] = "all",
    metric: MetricName | MetricFunction = "margin",
    run: xr.Dataset | None = None,
    n_random: int = 5,
    center: bool = True,
    corrected: bool = True,
    seed: int = 0,
    edits: Edits = (),
    **options: object,
) -> xr.Dataset:
    """Skip windows of blocks, one at a time, and measure what happens to the final choice.

    Over `window` (its first block): `flip_share`, `borderline_flip_share` (in the fifth of prompts
    nearest a flip) and the mean and median shift of the unskipped choice's margin, with intervals.
    Also `accuracy`, beside `unskipped_accuracy`, and `mean_kl`: KL(unskipped ‖ skipped) of the next token, in nats.
    Over (prompt, window): `flipped`, `choice_shift`, `skipped_correct`, `kl`, and the metric's `shift` with its mean.
    Without options the choice is the top token. `flip_rank` orders the windows, and says how surely.

    With a run, Table 3's rows are over `window_kind`. Over `adjusted_for`, `rotation_slope` says how the flip share
    goes with a window's rotation, alone and beyond its depth and update size; sweep all windows for that.

    Args:
        model: See `trace`.
        prompts: See `trace`.
        width: Blocks in a window.
        windows: ``"all"``; ``"paper"`` for the fragile, the critical and some random windows, which
            the masks `fragile`, `critical` and `random` tell apart; or the first blocks.
        metric: See `patch_sweep`. Prompts without options or an answer have no shift of the margin.
        run: A run with states, from which the fragile and critical windows are found. For
            ``"paper"`` the prompts are traced if there is none.
        n_random: How many random windows ``"paper"`` draws, from all windows.
        center: See `aggregate`.
        corrected: Find the windows from the corrected rotation, or else from the paper's.
        seed: For the random windows.
        edits: Applied in every pass, the unskipped one too.
        **options: See `trace`.

    Example:
        >>> sweep = tlt.skip_sweep(model, prompts, width=2)
        >>> sweep.flip_share.dims
        ('window',)
    """
    check_seed(seed)
    check_count("width", width)
    check_count("n_random", n_random, 0)
    prompts = as_prompts(prompts)
    measure = Metric.of(metric, [] if metric == "margin" else prompts)
    edits = as_edits(edits)
    settings = Settings.of(options, prompts)
    if isinstance(windows, str):
        check_choice("windows", windows, ("all", "paper"))
    asked = windows if isinstance(windows, str) else sorted(set(as_integers("windows", windows)))
    if asked == "paper" and run is None:
        model, settings, run = traced_first(model, prompts, edits, options, "skip_sweep", "windows", keep="states")
    geometry = None
    if run is not None:
        geometry = aggregate(run, center=center, width=width, corrected=corrected, resamples=2).isel(group=0)
    marked = {} if geometry is None else _marked_windows(geometry)
    traced_with = None if run is None else (run.attrs["weights"], run.attrs["stack"])

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits)
        net = session.net
        session.scene.wiring.require("stream edits", net)
        if traced_with not in (None, (net.fingerprint, net.stack)):
            raise TrajectoryError("run= was traced with another model or stack, so its windows are not this one's.")
        possible = range(net.n_layers - width + 1)
        starts = list(possible) if isinstance(asked, str) else asked
        kinds = dict(marked)
        if asked == "paper":
            kinds["random"] = np.random.default_rng(seed).permutation(possible)[:n_random].tolist()
            starts = sorted({start for of_kind in kinds.values() for start in of_kind})
        if not starts or starts[0] < 0 or starts[-1] not in possible:
            raise TrajectoryError(
                f"Windows of {width} blocks from {starts} are out of range: "
                f"the model has layers 0 to {net.n_layers - 1}."
            )
        frame = frame_of(session, "skip_sweep", SKIP_SWEEP.variables, width=width, metric=measure.name, seed=seed)
        frame = frame.assign_coords(window=starts).assign_attrs(rounding_floor=rounding_floor(session, measure))
        is_of_kind: Variables = {name: (("window",), np.isin(starts, of_kind)) for name, of_kind in kinds.items()}
        frame = with_variables(frame, is_of_kind)
        if geometry is not None:
            frame = _with_windows_described(frame, geometry, width)
        skips = [Effects(skipped=frozenset(range(start, start + width))) for start in starts]
        outline = Outline(frame, session.order(), session.lengths() * len(starts), 33 * len(starts) + 20)
        return Task(outline, lambda rows, tick: _skipping(session, measure, skips, rows, tick))

    return run_task(model, settings, build)


def _with_windows_described(frame: xr.Dataset, geometry: xr.Dataset, width: int) -> xr.Dataset:
    angle = "corrected_rotation" if geometry.attrs["corrected"] else "rotation"
    for name, values in {"window_rotation": geometry[angle], "window_update_size": geometry["update_size"]}.items():
        means = [values.values[start : start + width].mean() for start in frame["window"].values]
        frame = frame.assign({name: ("window", np.array(means))})
    return frame.assign_attrs(corrected=geometry.attrs["corrected"])


def _marked_windows(geometry: xr.Dataset) -> dict[str, list[int]]:
    width = geometry.attrs["width"]
    if not geometry["fragile"].any() and geometry.sizes["layer"] >= width + 2:
        raise TrajectoryError(
            f"No {width} blocks in a row have mean updates that stand out from noise, so there is no fragile window. "
            "Use more prompts, or a smaller width=."
        )
    if not geometry["fragile"].any():
        raise TrajectoryError(
            f"Rotation starts at layer 2, so {geometry.sizes['layer']} layers have no fragile window of {width}."
        )
    return {name: [int(geometry[name].values.argmax())] for name in ("fragile", "critical")}


@dataclass(frozen=True)
class _WithNextToken:
    """A gauge's rows, and behind them three columns that set the next token against the unskipped pass's.

    Those are the KL divergence, the lead of the unskipped top token, and whether another is now on top.
    """

    gauge: Gauge
    unskipped: dict[str | None, Tensor] = field(default_factory=dict)  # a prompt's own pass always comes first

    @property
    def width(self) -> int:
        return self.gauge.width + 3

    def score(self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int) -> Scores:
        rows = self.gauge.score(parts, places, streams, first)["score"]
        columns = rows.new_full((len(parts), 1, 3), torch.nan)
        firsts = [index for index, part in enumerate(parts) if part.number == 0]
        for start in range(0, len(firsts), ROWS_AT_ONCE):
            some = firsts[start : start + ROWS_AT_ONCE]
            own = [streams[places[index][0]].clone() for index in some]
            ids = [parts[index].encoded.prompt.id for index in some]
            before, after = self.gauge.log_probabilities([*map(self.unskipped.setdefault, ids, own), *own]).chunk(2)
            kl = (before.exp() * (before - after)).sum(-1)
            lead, _ = token_lead(after[:, None], before.argmax(-1))
            columns[some, 0] = torch.stack([kl, lead[:, 0], after.argmax(-1) != before.argmax(-1)], 1).to(columns)
        return {"score": torch.cat([rows, columns], -1)}


def _skipping(session: Session, metric: Metric, skips: Sequence[Effects], rows: Array, tick: Tick) -> Variables:
    parts = session.parts(session.rows(rows))
    gauge = session.gauge(metric, rows)
    scoring = _WithNextToken(gauge)
    changes = [(row, [skip]) for row in range(len(rows)) for skip in skips]
    before, after = final_scores(session.runner, scoring, parts, changes, share_of(tick, len(rows), 1))
    table = np.concatenate([before[:, None], after.reshape(len(rows), len(skips), -1)], 1)
    prompts = [session.prompts[row] for row in rows]
    targets = gauge.targets(before, prompts)
    values = gauge.values(np.concatenate(table)[:, :-3], targets.repeat(table.shape[1])).reshape(table.shape[:2])
    shift: Variables = {"shift": (("prompt", "window"), values[:, 1:] - values[:, :1])}
    return _choice_changes(gauge.scores(table), answer_places(prompts), table[..., -3:]) | shift


def _choice_changes(scores: Array, answers: Array, next_token: Array) -> Variables:
    """From scores over (prompt, pass, option), where pass 0 is the unskipped one."""
    kl, top_lead, has_other_top = np.moveaxis(next_token, -1, 0)
    shape = scores.shape[:2]
    flat = scores.reshape(-1, scores.shape[-1])
    choice = Contest.in_own_order(flat[:, None], np.full(len(flat), -1)).choice.reshape(shape)
    has_options = ~np.isnan(scores[:, :1, 0])
    lead = np.where(has_options, final_margin(flat, choice[:, 0].repeat(shape[1])).reshape(shape), top_lead)
    flipped = np.where(has_options, choice != choice[:, :1], has_other_top > 0)
    is_correct = final_margin(flat, answers.repeat(shape[1])).reshape(shape) > 0
    correct = np.where(answers[:, None] >= 0, is_correct, np.nan)
    by_window = ("prompt", "window")
    return {
        "choice_margin": (("prompt",), lead[:, 0]),
        "correct": (("prompt",), correct[:, 0]),
        "flipped": (by_window, flipped[:, 1:]),
        "choice_shift": (by_window, lead[:, 1:] - lead[:, :1]),
        "skipped_correct": (by_window, correct[:, 1:]),
        "kl": (by_window, kl[:, 1:]),
    }

"""The first paper's block skipping."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...analysis.causal.skip_sweep import SKIP_SWEEP
from ...analysis.decisions.contest import answer_places, final_margin
from ...analysis.geometry.aggregate import aggregate
from ...edits.base import Edits, as_edits
from ...edits.plan import Plan
from ...errors import TrajectoryError, check_choice, check_count, check_seed
from ...lenses.lens import Streams
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...readout.metrics import BoundMetric, Metric, MetricFunction, MetricName
from ...readout.scorers import Part
from ...readout.sheets import Reader, Readings
from ...readout.vocabulary import kl_divergence, token_lead
from ...results.schema import Array, Variables, as_integers, over, with_variables
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Task
from ..baselines import require_own_run, traced_first
from ..measuring import Measured, Round, choices_in, measured_frame, sweep_task
from ..running import as_it_is, working
from ..session import open_session


@takes_options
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
    **options: Unpack[AllOptions],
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

    def build(model: Model, geometry: xr.Dataset | None) -> Task:
        session = open_session(model, prompts, settings, edits)
        net = session.net
        session.scope.wiring.require("stream edits", net)
        if geometry is not None:
            require_own_run(geometry.attrs, net, "windows")
        possible = range(net.n_layers - width + 1)
        starts = list(possible) if isinstance(asked, str) else asked
        kinds = {} if geometry is None else _marked_windows(geometry)
        if asked == "paper":
            kinds["random"] = np.random.default_rng(seed).permutation(possible)[:n_random].tolist()
            starts = sorted({start for of_kind in kinds.values() for start in of_kind})
        if not starts or starts[0] < 0 or starts[-1] not in possible:
            raise TrajectoryError(
                f"Windows of {width} blocks from {starts} are out of range: "
                f"the model has layers 0 to {net.n_layers - 1}."
            )
        frame = measured_frame(session, SKIP_SWEEP, measure, width=width, seed=seed).assign_coords(window=starts)
        is_of_kind: Variables = {name: (("window",), np.isin(starts, of_kind)) for name, of_kind in kinds.items()}
        frame = with_variables(frame, is_of_kind)
        if geometry is not None:
            frame = _with_windows_described(frame, geometry, width)
        skips = [Plan(skipped=frozenset(range(start, start + width))) for start in starts]
        return sweep_task(session, measure, frame, skips, _by_window, _next_token_reader)

    with working(model, settings, as_it_is, SKIP_SWEEP.name) as work:
        if asked == "paper" and run is None:
            run = traced_first(work, prompts, edits, "windows", keep="states")
        geometry = None
        if run is not None:
            geometry = aggregate(run, center=center, width=width, corrected=corrected, resamples=2).isel(group=0)
        return work.result(partial(build, geometry=geometry))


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


def _next_token_reader(metric: BoundMetric) -> Reader:
    """One of the `kl` from the unskipped pass's next token, and of the `lead` of that pass's top token."""
    unskipped: dict[str | None, Tensor] = {}  # a prompt's own pass always comes first

    def read(parts: Sequence[Part], places: Sequence[Array], streams: Streams) -> dict[str, Tensor]:
        firsts = [index for index, part in enumerate(parts) if part.number == 0]
        values = metric.scorer.lens.unembedding.bias.new_full((2, len(parts)), torch.nan)
        for some, own in metric.decisions([places[index] for index in firsts], streams):
            keys = [parts[index].encoded.prompt.id for index in firsts[some]]
            changed = own.unbind()
            before, after = metric.log_probabilities([*map(unskipped.setdefault, keys, changed), *changed]).chunk(2)
            lead, _ = token_lead(after[:, None], before.argmax(-1))
            values[:, firsts[some]] = torch.stack([kl_divergence(before, after), lead[:, 0]])
        return {"kl": values[0], "lead": values[1]}

    return read


def _by_window(prompts: Round, measured: Measured) -> Variables:
    choices = choices_in(measured.own["score"])
    answers = answer_places([own.prompt for own in prompts.encoded])

    def lead_and_correct(read: Readings, owners: Array) -> tuple[Array, Array]:
        """The lead of the unskipped choice, and whether the answer leads."""
        scores = read["score"]
        lead = np.where(np.isnan(scores[:, 0]), read["lead"], final_margin(scores, choices[owners]))
        return lead, np.where(answers[owners] >= 0, final_margin(scores, answers[owners]) > 0, np.nan)

    lead, correct = lead_and_correct(measured.own, np.arange(len(answers)))
    skipped_lead, skipped_correct = lead_and_correct(measured.changed, measured.rows)
    by_change = {
        "flipped": measured.flipped,
        "choice_shift": skipped_lead - lead[measured.rows],
        "skipped_correct": skipped_correct,
        "kl": measured.changed["kl"],
        "shift": measured.shift,
    }
    return over(("prompt",), choice_margin=lead, correct=correct) | measured.by_prompt("window", **by_change)

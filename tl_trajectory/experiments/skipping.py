"""The first paper's block skipping."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..analysis.geometry import aggregate
from ..analysis.margins import Contest, answer_places, final_margin
from ..analysis.skipping import SKIP_SWEEP
from ..edits.base import Edits, as_edits
from ..engine.jobs import Effects
from ..engine.reading import Captured
from ..errors import TrajectoryError, check_choice, check_count
from ..models.lens import Lens
from ..models.loading import Model, ModelOrName
from ..prompts.prompt import Prompts, as_prompts
from ..readout.sheets import ScoreSheet, share_of, variants_of
from ..readout.vocabulary import token_lead
from ..results.schema import Array, Variables, as_integers, with_variables
from ..work.tasks import Outline, Task, Tick
from .baselines import traced_first
from .frames import frame_of
from .running import run_task
from .session import Session, open_session
from .settings import Options, Settings

PASSES_AT_ONCE = 64  # whose logits over the whole vocabulary are held


def skip_sweep(
    model: ModelOrName,
    prompts: Prompts,
    width: int = 4,
    *,
    windows: Literal["all", "paper"] | Iterable[int] = "all",
    run: xr.Dataset | None = None,
    n_random: int = 5,
    center: bool = True,
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[Options],
) -> xr.Dataset:
    """Skip windows of blocks, one at a time, and measure what happens to the final choice.

    Over `window` (its first block): `flip_share`, `borderline_flip_share` (in the fifth of prompts
    nearest a flip) and the mean and median shift of the unskipped choice's margin, with intervals.
    Also `accuracy`, beside `unskipped_accuracy`, and `mean_kl`: KL(unskipped ‖ skipped) of the next token, in nats.
    Over (prompt, window): `flipped`, `choice_shift`, `skipped_correct` and `kl`.
    Without options the choice is the top token.

    Args:
        model: See `trace`.
        prompts: See `trace`.
        width: Blocks in a window.
        windows: ``"all"``; ``"paper"`` for the fragile, the critical and some random windows, which
            the masks `fragile`, `critical` and `random` tell apart; or the first blocks.
        run: A run with states, from which the fragile and critical windows are found. For
            ``"paper"`` the prompts are traced if there is none.
        n_random: How many random windows ``"paper"`` draws, from all windows.
        center: See `aggregate`.
        seed: For the random windows and the intervals.
        edits: Applied in every pass, the unskipped one too.
        **options: See `trace`.

    Example:
        >>> sweep = tlt.skip_sweep(model, prompts, width=2)
        >>> sweep.flip_share.dims
        ('window',)
    """
    check_count("width", width)
    check_count("n_random", n_random, 0)
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    settings = Settings.of(options, prompts)
    if isinstance(windows, str):
        check_choice("windows", windows, ("all", "paper"))
    asked = windows if isinstance(windows, str) else sorted(set(as_integers("windows", windows)))
    if asked == "paper" and run is None:
        model, settings, run = traced_first(model, prompts, edits, options, "windows", keep="states")
    marked = {} if run is None else _marked_windows(run, width, center)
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
            starts = sorted({start for own in kinds.values() for start in own})
        if not starts or starts[0] < 0 or starts[-1] not in possible:
            raise TrajectoryError(
                f"Windows of {width} blocks from {starts} are out of range: "
                f"the model has layers 0 to {net.n_layers - 1}."
            )
        frame = frame_of(session, "skip_sweep", SKIP_SWEEP.variables, width=width, seed=seed).assign_coords(
            window=starts
        )
        frame = with_variables(frame, {name: (("window",), np.isin(starts, own)) for name, own in kinds.items()})
        skips = [Effects(skipped=frozenset(range(start, start + width))) for start in starts]
        outline = Outline(frame, session.order(), session.lengths() * len(starts), 25 * len(starts) + 20)
        return Task(outline, lambda rows, tick: _skipping(session, skips, rows, tick))

    return run_task(model, settings, build)


def _marked_windows(run: xr.Dataset, width: int, center: bool) -> dict[str, list[int]]:
    geometry = aggregate(run, center=center, width=width, resamples=2)
    if not geometry["fragile"].any():
        raise TrajectoryError(
            f"Rotation starts at layer 2, so {run.sizes['layer']} layers have no fragile window of {width}."
        )
    return {name: [int(geometry[name].values[0].argmax())] for name in ("fragile", "critical")}


class _NextTokens:
    """Compares the next token's distribution in each skipped pass with that in its prompt's own.

    Attributes:
        kl, lead, flipped: Over (prompt, pass), where pass 0 is the unskipped one. `lead` is that of its top token.
    """

    def __init__(self, lens: Lens, n_prompts: int, n_windows: int) -> None:
        self.unembedding = lens.unembedding
        self.n_windows = n_windows
        self.unskipped: dict[int, Tensor] = {}
        self.kl, self.lead = np.zeros((2, n_prompts, 1 + n_windows))
        self.flipped = np.zeros(self.kl.shape, bool)

    def enter(self, sheet: ScoreSheet, captured: Captured, is_skipped: bool) -> None:
        """Take one batch, and hand it on to its sheet."""
        sheet.consume(captured)
        streams = captured.stack("output")[:, 0]
        parts = [sheet.parts[member] for member in captured.members]
        reads = [
            (part.row, int(places[0])) for part, places in zip(parts, captured.places, strict=True) if part.number == 0
        ]
        if not is_skipped:
            self.unskipped |= {row: streams[place] for row, place in reads}
        for start in range(0, len(reads), PASSES_AT_ONCE):
            rows, places = map(np.array, zip(*reads[start : start + PASSES_AT_ONCE], strict=True))
            cells = (rows // self.n_windows, 1 + rows % self.n_windows) if is_skipped else (rows, 0 * rows)
            before = torch.stack([self.unskipped[row] for row in cells[0]])
            self._compare(cells, torch.stack([before, streams[places.tolist()]], 1))

    def _compare(self, cells: tuple[Array, Array], streams: Tensor) -> None:
        logits = self.unembedding.logits(self.unembedding.features(streams))
        top = logits.argmax(-1)
        log_p = self.unembedding.widen(logits).log_softmax(-1)
        self.kl[cells] = (log_p[:, 0].exp() * (log_p[:, 0] - log_p[:, 1])).sum(-1).cpu().numpy()
        self.lead[cells] = token_lead(logits[:, 1:], top[:, 0])[0][:, 0].cpu().numpy()
        self.flipped[cells] = (top[:, 0] != top[:, 1]).cpu().numpy()


def _skipping(session: Session, skips: Sequence[Effects], rows: Array, tick: Tick) -> Variables:
    parts = session.parts(session.rows(rows))
    variants, varied_parts = variants_of(parts, [(row, skip) for row in range(len(rows)) for skip in skips])
    last_output = session.scene.wiring.sites.of("output")[-1:]
    before = ScoreSheet(session.scorer, parts, last_output)
    after = ScoreSheet(session.scorer, varied_parts, last_output, share_of(tick, len(rows), len(variants)))
    tokens = _NextTokens(session.scorer.lens, len(rows), len(skips))
    reading = replace(before.reading, consume=lambda captured: tokens.enter(before, captured, False))
    variant_reading = replace(after.reading, consume=lambda captured: tokens.enter(after, captured, True))
    session.runner.run([part.job for part in parts], reading, variants, variant_reading)
    scores = np.concatenate([before.scores, after.scores.reshape(len(rows), len(skips), -1)], 1)
    answers = answer_places(session.prompts[row] for row in rows)
    return _choice_changes(scores, answers, tokens)


def _choice_changes(scores: Array, answers: Array, tokens: _NextTokens) -> Variables:
    """From scores over (prompt, pass, option), where pass 0 is the unskipped one."""
    shape = scores.shape[:2]
    flat = scores.reshape(-1, scores.shape[-1])
    choice = Contest.in_own_order(flat[:, None], np.full(len(flat), -1)).choice.reshape(shape)
    has_options = ~np.isnan(scores[:, :1, 0])
    lead = np.where(has_options, final_margin(flat, choice[:, 0].repeat(shape[1])).reshape(shape), tokens.lead)
    flipped = np.where(has_options, choice != choice[:, :1], tokens.flipped)
    is_correct = final_margin(flat, answers.repeat(shape[1])).reshape(shape) > 0
    correct = np.where(answers[:, None] >= 0, is_correct, np.nan)
    by_window = ("prompt", "window")
    return {
        "choice_margin": (("prompt",), lead[:, 0]),
        "correct": (("prompt",), correct[:, 0]),
        "flipped": (by_window, flipped[:, 1:]),
        "choice_shift": (by_window, lead[:, 1:] - lead[:, :1]),
        "skipped_correct": (by_window, correct[:, 1:]),
        "kl": (by_window, tokens.kl[:, 1:]),
    }

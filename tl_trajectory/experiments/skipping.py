"""The first paper's block skipping."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..analysis.geometry import aggregate
from ..analysis.skipping import SKIP_SWEEP
from ..edits.base import Edit, as_edits
from ..edits.plan import Job
from ..engine.options import Options
from ..engine.passes import Captured
from ..engine.running import loaded, run_task
from ..engine.session import Session
from ..engine.trace import trace
from ..errors import TrajectoryError, check_choice, check_count
from ..prompts.prompt import Prompts, as_prompts
from ..results.folder import RunFolder
from ..results.schema import Array, Variables, as_integers, fill, with_variables
from ..results.writer import refuse_foreign
from ..work.tasks import Outline, Task, Tick


def skip_sweep(
    model: Any,
    prompts: Prompts,
    width: int = 4,
    *,
    windows: str | Iterable[int] = "all",
    run: xr.Dataset | None = None,
    n_random: int = 5,
    center: bool = True,
    seed: int = 0,
    edits: Edit | Iterable[Edit] = (),
    **options: Any,
) -> xr.Dataset:
    """Skip windows of blocks, one at a time, and measure what happens to the final choice.

    Over `window` (its first block): `flip_share`, `borderline_flip_share` (in the fifth of prompts
    nearest a flip) and the mean and median shift of the unskipped choice's margin, with intervals.
    Over (prompt, window): `flipped` and `choice_shift`. Without options the choice is the top token.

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
    settings, given, applied = Options.of(options), as_prompts(prompts), as_edits(edits)
    if isinstance(windows, str):
        check_choice("windows", windows, ("all", "paper"))
    asked = windows if isinstance(windows, str) else sorted(set(as_integers("windows", windows)))
    if asked == "paper" and run is None:
        if settings.shard:
            raise TrajectoryError("All shards must use the same windows. Trace the prompts first, and pass run=.")
        if settings.out is not None:
            refuse_foreign(RunFolder(settings.out))
        if not settings.workers:
            model, options = loaded(model, settings), options | {"load": None}
            settings = Options.of(options)
        baseline: dict[str, Any] = options | {"out": settings.out and Path(settings.out) / "baseline"}
        run = trace(model, given, edits=applied, **baseline)
    marks = {} if run is None else _marked_windows(run, width, center)
    traced = None if run is None else (run.attrs["weights"], run.attrs["stack"])

    def build(model: Any) -> Task:
        session = Session(model, given, settings, applied)
        session.wiring.require("stream edits", session.net)
        if traced not in (None, (session.net.fingerprint, session.net.stack)):
            raise TrajectoryError("run= was traced with another model or stack, so its windows are not this one's.")
        possible = range(session.net.n_layers - width + 1)
        starts: Any = list(possible) if asked == "all" else asked
        kinds = dict(marks)
        if asked == "paper":
            kinds["random"] = np.random.default_rng(seed).permutation(possible)[:n_random].tolist()
            starts = sorted({start for found in kinds.values() for start in found})
        if not starts or starts[0] < 0 or starts[-1] not in possible:
            raise TrajectoryError(
                f"Windows of {width} blocks from {starts} are out of range: "
                f"the model has layers 0 to {session.net.n_layers - 1}."
            )
        frame = session.frame("skip_sweep", SKIP_SWEEP.variables, width=width, seed=seed).assign_coords(window=starts)
        frame = with_variables(frame, {name: (("window",), np.isin(starts, found)) for name, found in kinds.items()})
        request = session.final_request(range(start, start + width) for start in starts)

        def compute(rows: Array, tick: Tick) -> Variables:
            jobs, found = session.plan.jobs([session.encoded[row] for row in rows]), Variables()
            for indices, captured in session.run(jobs, request):
                fill(found, len(rows), indices, _choice_changes(session, [jobs[i] for i in indices], captured))
                tick(len(indices))
            return found

        return Task(Outline(frame, session.order(), session.lengths() * len(starts), 9 * len(starts) + 20), compute)

    return run_task(model, settings, build)


def _marked_windows(run: xr.Dataset, width: int, center: bool) -> dict[str, list[int]]:
    geometry = aggregate(run, center=center, width=width, resamples=2)
    if not geometry["fragile"].any():
        raise TrajectoryError(
            f"Rotation starts at layer 2, so {run.sizes['layer']} layers have no fragile window of {width}."
        )
    return {name: [int(geometry[name].values[0].argmax())] for name in ("fragile", "critical")}


def _lead(scores: Tensor) -> tuple[Tensor, Tensor]:
    """From scores over (job, pass, candidate): whether each pass flips the first's choice, and its lead."""
    choice = scores.argmax(-1, keepdim=True)
    first = choice[:, :1].expand_as(choice)
    lead = scores.gather(-1, first)[..., 0] - scores.scatter(-1, first, -torch.inf).amax(-1)
    return (choice != first)[..., 0], lead


def _choice_changes(session: Session, jobs: list[Job], captured: list[Captured]) -> Variables:
    features, table = torch.cat([session.final_features(part) for part in captured], 1), session.option_table(jobs)
    flipped, lead = _lead(table.scores(features).masked_fill(~table.valid[:, None], -torch.inf))
    if bare := [i for i, job in enumerate(jobs) if not job.encoded.prompt.options]:
        for rows in torch.tensor(bare, device=features.device).split(16):
            flipped[rows], lead[rows] = _lead(session.head.logits(features[rows]).float())
    margin = lead.cpu().numpy().astype(float)
    return {
        "choice_margin": (("prompt",), margin[:, 0]),
        "flipped": (("prompt", "window"), flipped[:, 1:].cpu().numpy()),
        "choice_shift": (("prompt", "window"), margin[:, 1:] - margin[:, :1]),
    }

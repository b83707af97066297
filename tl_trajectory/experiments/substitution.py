"""The second paper's substitution, run live beside its replay."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from ..analysis.decomposition import decompose
from ..analysis.margins import Contest
from ..analysis.replay import PAIRINGS, pair_up, require_some
from ..analysis.substitution import SUBSTITUTION_SWEEP
from ..edits.activations import Ablate
from ..edits.plan import Job
from ..engine.options import Options
from ..engine.readout import Readout
from ..engine.running import run_task
from ..engine.session import Session
from ..errors import TrajectoryError, check_choice
from ..prompts.prompt import Prompt, Prompts, as_prompts, digest, prompt_hash
from ..results.schema import Array, Layers, Variables, fill, objects, with_variables
from ..work.tasks import Outline, Task, Tick
from .common import require_options


def substitution_sweep(
    model: Any,
    component: str,
    layers: Layers,
    *,
    targets: Prompts,
    sources: Prompts,
    controls: Prompts = (),
    pairing: str = "all",
    seed: int = 0,
    **options: Any,
) -> xr.Dataset:
    """Put each source's attention or MLP output into each target's pass, and set the result beside the replay.

    Over (prompt, source): `live_shift` and `replay_shift` of the target's final margin, NaN for pairs
    that are not run. Over `pairs`: their means, positive shares, `sign_agreement` and `correlation`,
    with intervals. A live patch carries the source's letter, while the replay carries a push toward
    whatever is correct, so the headline is the group ``same_answer``.

    Args:
        model: See `trace`.
        component: ``"attention"``, ``"cross_attention"`` or ``"mlp"``; patched at the decision position.
        layers: The blocks.
        targets: In the paper, the wrong prompts.
        sources: In the paper, the stable-correct prompts.
        controls: Wrong prompts. Each is a source for the targets whose answer it chose.
        pairing: Of targets and sources; see `replay`.
        seed: For the pairing and the intervals.
        **options: See `trace`.

    Example:
        >>> live = tlt.substitution_sweep(model, "mlp", [2, 3], targets=prompts[:4], sources=prompts[4:8])
        >>> live.live_shift.shape
        (4, 4)
    """
    check_choice("component", component, ("attention", "cross_attention", "mlp"))
    check_choice("pairing", pairing, PAIRINGS)
    settings, place = Options.of(options), Ablate(component, layers)
    targets, sources, controls = map(_listed, (targets, sources, controls))
    require_some(targets, "target")
    require_some(sources, "source")
    require_options([*targets, *sources, *controls], "substitution_sweep")
    controlled, n_sources = {prompt.id for prompt in controls}, len(sources)
    donors = as_prompts([*sources, *controls])  # all that give an output

    def build(model: Any) -> Task:
        session = Session(model, targets, settings)
        origin = Session(session.net, donors, settings)
        origin.noise = session.noise
        site, is_control = place.site(session.plan), np.array([p.id in controlled for p in origin.prompts])
        if is_control.all():
            raise TrajectoryError("Every source is too long, so none is left.")
        paired = np.zeros((len(session.prompts), len(origin.prompts)), bool)
        if pairing == "all":
            paired[:, ~is_control] = True
        else:
            paired[pair_up(len(paired), int((~is_control).sum()), pairing, seed)] = True
        record: dict[str, Any] = {
            "component": component,
            "layers": str(list(site.layers)),
            "pairing": pairing,
            "seed": seed,
        }
        frame = session.frame(
            "substitution_sweep",
            SUBSTITUTION_SWEEP.variables,
            sources=digest([*map(prompt_hash, donors)], n_sources),
            **record,
        )
        frame = frame.assign_coords(source=objects(p.id for p in origin.prompts))
        passes, source_passes = _Passes(session, component, site.layers), _Passes(origin, component, site.layers)

        @cache
        def traced_sources() -> tuple[xr.Dataset, list[Tensor]]:
            run, outputs, _ = source_passes.run(np.arange(len(origin.prompts)), [], lambda n: None)
            return run, outputs

        def compute(rows: Array, tick: Tick) -> Variables:
            donor_run, outputs = traced_sources()
            kind = _kinds(frame["answer"].values[rows], donor_run, paired[rows], is_control)
            cells = np.nonzero(kind != "")
            encoded = [session.encoded[rows[i]] for i in cells[0]]
            jobs = [Job(e, (site.patch(0, e, outputs[j], j),)) for e, j in zip(encoded, cells[1].tolist(), strict=True)]
            run, _, scores = passes.run(rows, jobs, tick)
            rank, margin = run["option_rank"].values, run["margin"].values[:, -1]
            target = np.take_along_axis(rank, Contest.of(run).target[:, None], 1)[cells[0], 0]
            later = Contest(scores[:, None], np.where(np.isnan(scores), -1, np.arange(scores.shape[1])), target)
            live, replayed = np.full((2, *kind.shape), np.nan)
            live[cells] = later.margin(scores[:, None])[:, 0] - margin[cells[0]]
            replayed[cells] = source_passes.total(donor_run)[cells[1]] - passes.total(run)[cells[0]]
            dims = ("prompt", "source")
            found = {"live_shift": live, "replay_shift": replayed, "pair": kind}
            return {name: (dims, values) for name, values in found.items()} | {"final_margin": (("prompt",), margin)}

        return Task(Outline(frame, session.order(), session.lengths() + paired.sum(1), 70 * len(donors) + 20), compute)

    return run_task(model, settings, build)


def _listed(prompts: Prompts) -> list[Prompt]:
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # listing these would give their keys
        return as_prompts(prompts)
    given = [prompts] if isinstance(prompts, Prompt | str) else list(prompts)
    return as_prompts(given) if given else []


def _kinds(answers: Array, donors: xr.Dataset, paired: Array, is_control: Array) -> Array:
    """Each pair's group; "" for a pair that is not run."""
    known = answers[:, None] != ""
    same = known & (answers[:, None] == donors["answer"].values)
    kind = np.where(paired, np.where(same, "same_answer", "other_answer"), "").astype(object)
    kind[is_control & known & ~same & (answers[:, None] == donors["prediction"].values)] = "control"
    return kind


class _Passes:
    """Traces prompts in the same batches as their patched passes, which then cost one token each."""

    def __init__(self, session: Session, component: str, layers: Sequence[int]) -> None:
        self.session, self.component, self.layers = session, component, list(layers)
        self.readout = Readout(session, (), None, edited=bool(session.user_hooks))
        self.frame = self.readout.describe(session.frame("run", with_metadata=False))

    def total(self, run: xr.Dataset) -> Array:
        """Each prompt's recorded terms, summed over the layers."""
        total: Array = decompose(run).sel(component=self.component).values[:, self.layers].sum(1)
        return total

    def run(self, rows: Array, patched: Iterable[Job], tick: Tick) -> tuple[xr.Dataset, list[Tensor], Array]:
        """The run of these prompts, their outputs at the site, and the final scores of the patched passes."""
        session, n = self.session, len(rows)
        jobs = [*(Job(session.encoded[row]) for row in rows), *patched]
        found, outputs = Variables(), dict[int, Tensor]()
        scores = np.full((len(jobs), max(len(prompt.options) for prompt in session.prompts)), np.nan)
        for indices, (captured,) in session.run(jobs, self.readout.request()):
            final = session.option_table(jobs[i] for i in indices).scores(session.final_features(captured))
            scores[indices, : final.shape[-1]] = final[:, 0].cpu().numpy()
            if places := [place for place, i in enumerate(indices) if i < n]:
                own, part = [indices[place] for place in places], {name: x[places] for name, x in captured.items()}
                fill(found, n, own, self.readout([jobs[i] for i in own], part, self.frame.isel(prompt=rows[own])))
                outputs.update(zip(own, part[self.component][:, self.layers, None].cpu(), strict=True))
            tick(len(indices) * n / len(jobs))
        return with_variables(self.frame.isel(prompt=rows), found), [outputs[i] for i in range(n)], scores[n:]

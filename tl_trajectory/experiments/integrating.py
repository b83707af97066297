"""The passes over which a gradient is averaged, for maps and for edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ..edits.pairing import Alignment
from ..edits.units import Unit
from ..engine.gradients import Slope, slopes
from ..engine.jobs import NO_EFFECTS, Effects
from ..engine.reading import side_by_side
from ..engine.recording import Recording, SiteGroup
from ..errors import TrajectoryError, check_choice, check_count
from ..models.wiring.sites import Site
from .measuring import Change, Round


def n_steps(method: str, steps: int, metric: object) -> int:
    """How many passes are integrated over; 0 for the other methods."""
    check_choice("method", method, ("exact", "gradient", "integrated"))
    check_count("steps", steps)
    if method == "gradient" and metric == "kl":
        raise TrajectoryError(
            'The KL has no slope at the unedited pass, so every estimate would be 0. Pass method="integrated".'
        )
    return steps if method == "integrated" else 0


@dataclass(frozen=True)
class Route:
    """A way from the source to the prompt. With no steps, it is the prompt's own pass alone.

    Attributes:
        moved: The units that are moved.
        alignments: For each part, what those get at the source's end.
        nudge: With no steps, the share of the way to the source at which the gradient is taken.
    """

    steps: int = 0
    moved: Sequence[Unit] = ()
    alignments: Sequence[Alignment] = ()
    nudge: float = 0

    def slopes(self, prompts: Round, sites: Sequence[Site], positions: Sequence[Sequence[int]]) -> dict[Site, Slope]:
        """The metric's slopes over (step, position, ...), with the given positions of all parts side by side.

        Step k lies k / steps from the source. A norm's gradient has no bound where the whole stream is 0, so from there
        it lies half a step further.
        """
        at_source = [alignment.effects(self.moved) for alignment in self.alignments] or [NO_EFFECTS] * len(positions)
        is_of_stream = any(unit.sites[0].component in ("input", "output") for unit in self.moved)
        first = 0.5 if is_of_stream and not any(own.recording for own in self.alignments) else 0
        shares = [1 - (first + step) / self.steps for step in range(self.steps)] or [self.nudge]
        changes = []
        for row, passes in prompts.passes.items():
            changes += [Change(row, [_partly(at_source[index], share) for index in passes]) for share in shares]
        variants, objective = prompts.objective(changes)
        starts = np.cumsum([0, *map(len, positions)])
        rows = []
        for number, (variant, part) in enumerate(zip(variants, objective.parts, strict=True)):
            step = part.row % len(shares)
            rows.append(step * starts[-1] + np.arange(starts[variant.base], starts[variant.base + 1]))
            reads = (*variant.job.reads, *positions[variant.base])
            variants[number] = replace(variant, job=replace(variant.job, reads=reads))
        found = slopes(prompts.session.runner, prompts.jobs, variants, rows, sites, objective)
        shape = (len(shares), int(starts[-1]))
        return {site: Slope(*(own.unflatten(0, shape) for own in slope)) for site, slope in found.items()}


def _partly(effects: Effects, share: float) -> Effects:
    return Effects(tuple(replace(patch, share=share, key=None) for patch in effects.patches))


def own_recordings(prompts: Round, groups: Sequence[SiteGroup], positions: Sequence[Sequence[int]]) -> list[Recording]:
    """Those of the prompts' own passes, for each part that has positions."""
    jobs = [replace(job, reads=own) for job, own in zip(prompts.jobs, positions, strict=True) if own]
    return [Recording([job], groups) for job in jobs]


def by_site(groups: Sequence[SiteGroup], picks: Sequence[tuple[Recording, slice | list[int]]]) -> dict[Site, Tensor]:
    """Some rows of each of some recordings side by side, over (position, ...)."""
    values: dict[Site, Tensor] = {}
    for group in groups if picks else ():
        joined = side_by_side([recording.values(group, rows) for recording, rows in picks])
        values |= dict(zip(group, joined, strict=True))
    return values

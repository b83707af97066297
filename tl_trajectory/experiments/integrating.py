"""The passes over which a gradient is averaged, for maps and for edges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..edits.supply import Filling
from ..edits.units import Unit
from ..engine.gradients import Slope
from ..engine.jobs import NO_EFFECTS, Effects
from ..errors import TrajectoryError, check_choice, check_count
from ..models.wiring.sites import Site
from ..readout.metrics import Gauge
from ..readout.objectives import Objective
from ..readout.scorers import Part
from ..results.schema import Array
from .session import Session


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
        fillings: For each part, what those get at the source's end.
    """

    steps: int = 0
    moved: Sequence[Unit] = ()
    fillings: Sequence[Filling] = ()

    def slopes(
        self,
        session: Session,
        gauge: Gauge,
        parts: Sequence[Part],
        targets: Array,
        sites: Sequence[Site],
        positions: Sequence[Sequence[int]],
    ) -> list[list[dict[Site, Slope]]]:
        """For each part and step, the metric's slopes at the part's positions.

        Step k lies k / steps from the source.
        """
        at_source = [filling.effects(self.moved) for filling in self.fillings] or [NO_EFFECTS] * len(parts)
        by_row: dict[int, list[Effects]] = {}
        for part, effects in zip(parts, at_source, strict=True):
            by_row.setdefault(part.row, []).append(effects)
        shares = [1 - step / self.steps for step in range(self.steps)] or [0]
        changes = [(row, [_partly(own, share) for own in passes]) for row, passes in by_row.items() for share in shares]
        objective = Objective(session.runner, gauge, parts, changes, targets)
        by_part: list[list[dict[Site, Slope]]] = [[] for _ in parts]
        for variant, slopes in zip(objective.variants, objective.slopes(sites, positions), strict=True):
            by_part[variant.base].append(slopes)
        return by_part


def _partly(effects: Effects, share: float) -> Effects:
    return Effects(tuple(replace(patch, share=share, key=None) for patch in effects.patches))

"""`sweep`: the user's own edits, measured by the core of every experiment."""

import json
from collections.abc import Mapping
from typing import Any, Unpack

import xarray as xr

from ..analysis.causal.sweep import SWEEP
from ..analysis.decisions.contest import final_margin
from ..edits.base import Edits, as_edits
from ..errors import TrajectoryError, listing
from ..models.loading.load_model import Model, ModelOrName
from ..prompts.collection import Prompts, as_prompts
from ..readout.metrics import Metric, MetricFunction, MetricName
from ..results.schema import Variables, objects, over
from ..work.options import AllOptions
from ..work.settings import Settings, takes_options
from ..work.tasks import Task
from .measuring import Measured, Round, choices_in, measured_frame, sweep_task
from .running import run_task
from .session import open_session


@takes_options
def sweep(
    model: ModelOrName,
    prompts: Prompts,
    edits: Mapping[Any, Edits],
    *,
    metric: MetricName | MetricFunction = "margin",
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Try each of some edits on its own, measure what it does to every prompt, and rank them.

    Each prompt runs once unedited. An edit then runs only the tokens and blocks that it can change.

    Over (prompt, edit): `shift`, the metric after − before; `flipped`, whether the choice changes, as in `compare`; and
    `choice_lead`, the margin of the option that is then chosen. Over `prompt`: the unedited `final_metric`.
    Over `edit`, each with an interval: `mean_shift`, `flip_share`, and `rank` by the size of the mean shift, from 1.

    Args:
        model: See `trace`.
        prompts: See `trace`.
        edits: Maps each label to an edit, or to a list of edits that act together.
        metric: See `patch_sweep`.
        **options: See `trace`.

    Example:
        >>> tried = tlt.sweep(model, prompts, {f"MLP {layer}": tlt.Ablate("mlp", layer) for layer in range(3)})
        >>> tried["shift"].dims
        ('prompt', 'edit')
    """
    if not (isinstance(edits, Mapping) and edits):
        raise TrajectoryError(
            'edits= maps labels to edits, and needs at least one: {"no MLP 3": tlt.Ablate("mlp", 3)}.'
        )
    by_label = {str(label): as_edits(own) for label, own in edits.items()}
    if len(by_label) < len(edits):
        raise TrajectoryError(f"Labels are stored as texts, and some of these read alike: {listing(map(repr, edits))}.")
    described = [f"{label}: {' + '.join(map(repr, own)) or 'no edit'}" for label, own in by_label.items()]
    prompts = as_prompts(prompts)
    measure = Metric.of(metric, prompts)
    settings = Settings.of(options, prompts)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, alternatives=list(by_label.values()))
        frame = measured_frame(session, SWEEP, measure, edits=json.dumps(described))
        return sweep_task(session, measure, frame.assign_coords(edit=objects(by_label)), session.alternatives, _by_edit)

    return run_task(model, settings, build)


def _by_edit(prompts: Round, measured: Measured) -> Variables:
    scores = measured.changed["score"]
    lead = final_margin(scores, choices_in(scores))
    by_edit = measured.by_prompt("edit", shift=measured.shift, flipped=measured.flipped, choice_lead=lead)
    return by_edit | over(("prompt",), final_metric=measured.before)

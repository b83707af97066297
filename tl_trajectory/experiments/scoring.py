"""Scoring new prompts with a fitted probe."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr

from ..analysis.probing import PROBE_SCORES, Linear
from ..edits.base import Edit, as_edits
from ..engine.options import Options
from ..engine.passes import Read, Request
from ..engine.running import run_task
from ..engine.session import Session
from ..errors import TrajectoryError
from ..models.basis import basis_of
from ..prompts.prompt import Prompts, as_prompts
from ..results.provenance import differences
from ..results.schema import Array, Variables
from ..results.selection import require
from ..work.tasks import Outline, Task, Tick


def apply_probe(
    model: Any, probe: xr.Dataset, prompts: Prompts, *, edits: Edit | Iterable[Edit] = (), **options: Any
) -> xr.Dataset:
    """Score prompts with a probe from `fit_probe`, running only the blocks that it reads.

    Gives `probability` over (prompt, class) and each prompt's `predicted` class. Tokenisation, stack
    and lens are those of the probe's run; a tuned lens must be passed again. See `trace` for the rest.

    Example:
        >>> scored = tlt.apply_probe(model, tlt.fit_probe(run, "subject", k=2), ["What is a cell?"])
        >>> scored.probability.dims
        ('prompt', 'class')
    """
    fitted = require(probe, "weight", kind="probe").attrs
    lens = "norm" if fitted["lens"].startswith("tuned") else fitted["lens"]
    settings = Options.of({**json.loads(fitted["tokenization"]), "stack": fitted["stack"], "lens": lens, **options})
    given, applied, classes = as_prompts(prompts), as_edits(edits), probe["class"].values
    linear = Linear(probe["weight"].values, probe["intercept"].values)

    def build(model: Any) -> Task:
        session = Session(model, given, settings, applied)
        name = hashlib.sha256(linear.weight.tobytes()).hexdigest()[:16]
        frame = session.frame("probe_scores", PROBE_SCORES.variables, probe=name)
        if found := differences(fitted, frame.attrs, ("weights", "stack", "lens")):
            raise TrajectoryError(
                f"The probe was fitted on {fitted['model']} under other settings: {'; '.join(found)}."
            )
        basis = basis_of(session.head, json.loads(fitted["vocabulary"]))
        request = Request({"output": Read("hook_resid_post", range(fitted["k"] + 1))})

        def compute(rows: Array, tick: Tick) -> Variables:
            probability = np.empty((len(rows), len(classes)))
            for indices, (captured,) in session.run(session.plan.jobs([session.encoded[row] for row in rows]), request):
                change = session.head.features(captured["output"]).diff(dim=1)
                mean = (change @ basis.mean_row)[..., None] * basis.size**0.5 * (not fitted["center"])
                probability[indices] = linear.probabilities(torch.cat([change @ basis.root, mean], -1).cpu().numpy())
                tick(len(indices))
            return {
                "probability": (("prompt", "class"), probability),
                "predicted": (("prompt",), classes[probability.argmax(1)]),
            }

        outline = Outline(
            frame.assign_coords({"class": classes}), session.order(), session.lengths(), 8 * len(classes) + 60
        )
        return Task(outline, compute)

    return run_task(model, settings, build)

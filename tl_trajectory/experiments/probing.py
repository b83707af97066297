"""Scoring new prompts with a fitted probe."""

import hashlib
import json
from typing import Unpack

import numpy as np
import torch
import xarray as xr

from ..analysis.design import Linear
from ..analysis.probing import PROBE_SCORES
from ..edits.base import Edits, as_edits
from ..engine.jobs import Job
from ..engine.reading import Captured, Read, Reading
from ..errors import TrajectoryError
from ..models.basis import basis_of
from ..models.loading import Model, ModelOrName
from ..prompts.collection import Prompts, as_prompts
from ..results.provenance import differences
from ..results.schema import Array, Variables
from ..results.selection import require
from ..work.tasks import Outline, Task, Tick
from .frames import frame_of
from .running import run_task
from .session import open_session
from .settings import Options, Settings


def apply_probe(
    model: ModelOrName, probe: xr.Dataset, prompts: Prompts, *, edits: Edits = (), **options: Unpack[Options]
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
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    settings = Settings.of({**json.loads(fitted["tokenization"]), "stack": fitted["stack"], "lens": lens, **options})
    classes = probe["class"].values
    linear = Linear(probe["weight"].values, probe["intercept"].values)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits)
        name = hashlib.sha256(linear.weight.tobytes()).hexdigest()[:16]
        frame = frame_of(session, "probe_scores", PROBE_SCORES.variables, probe=name).assign_coords({"class": classes})
        if differing := differences(fitted, frame.attrs, ("weights", "stack", "lens")):
            raise TrajectoryError(
                f"The probe was fitted on {fitted['model']} under other settings: {'; '.join(differing)}."
            )
        basis = basis_of(session.scorer.lens.unembedding, json.loads(fitted["vocabulary"]))
        mean_weight = 0.0 if fitted["center"] else basis.size**0.5
        reads = {"output": Read(session.scene.wiring.sites.over("output", range(fitted["k"] + 1)))}

        def compute(rows: Array, tick: Tick) -> Variables:
            probability = np.empty((len(rows), len(classes)))

            def consume(captured: Captured) -> None:
                change = session.scorer.lens.features(captured.stack("output")).diff(dim=1)
                update = torch.cat([change @ basis.root, (change @ basis.mean_row)[..., None] * mean_weight], -1)
                by_layer = update.cpu().numpy()[captured.first_places()].swapaxes(0, 1)
                probability[captured.members] = linear.probabilities(list(by_layer))
                tick(len(captured.members))

            encoded = session.rows(rows)
            pairs = zip(encoded, session.plan.effects(encoded, session.runner), strict=True)
            jobs = [Job(tokens.ids, [tokens.position], effects, tokens.prompt.name) for tokens, effects in pairs]
            session.runner.run(jobs, Reading(reads, consume))
            return {
                "probability": (("prompt", "class"), probability),
                "predicted": (("prompt",), classes[probability.argmax(1)]),
            }

        return Task(Outline(frame, session.order(), session.lengths(), 8 * len(classes) + 60), compute)

    return run_task(model, settings, build)

"""Scoring new prompts with a fitted probe."""

import hashlib
from collections.abc import Mapping
from typing import Any, Unpack

import torch
import xarray as xr

from ...analysis.geometry.states import MEAN_IS_LOST
from ...analysis.probes.design import Linear
from ...analysis.probes.probe import PROBE_SCORES
from ...edits.base import Edits, as_edits
from ...engine.budget import COPIES
from ...engine.jobs import Job
from ...engine.recording import record
from ...errors import TrajectoryError
from ...lenses.basis import basis_of
from ...lenses.belonging import model_differences, transferred
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...results.provenance import UNFITTED
from ...results.record import Record
from ...results.schema import Array, Variables
from ...results.selection import require
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..frames import frame_of
from ..running import run_task
from ..session import Session, open_session

OF_THE_TEMPLATE = ("system", "chat_template_kwargs", "chat_date")
# The keywords that change a probe's inputs. Those for overlong prompts choose the text, which is new anyway.
TOKEN_SETTINGS = ("position", "bos", "eos", "chat", *OF_THE_TEMPLATE)


@takes_options
def apply_probe(
    model: ModelOrName, probe: xr.Dataset, prompts: Prompts, *, edits: Edits = (), **options: Unpack[AllOptions]
) -> xr.Dataset:
    """Score prompts with a probe from `fit_probe`, running only the blocks that it reads.

    Gives `probability` over (prompt, class) and each prompt's `predicted` class. Tokenisation, stack
    and lens are those of the probe's run; a tuned lens and any edits must be passed again. Other weights, edits or
    settings are refused, unless ``transfer=True``. See `trace` for the rest.

    Args:
        probe: From `fit_probe`.

    Example:
        >>> scored = tlt.apply_probe(model, tlt.fit_probe(run, "subject", k=2), ["What is a cell?"])
        >>> scored.probability.dims
        ('prompt', 'class')
    """
    fitted = require(probe, "weight", kind="probe").attrs
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    settings = _settings(fitted, options)
    classes = probe["class"].values
    linear = Linear(probe["weight"].values, probe["intercept"].values)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits)
        name = hashlib.sha256(linear.weight.tobytes()).hexdigest()[:16]
        frame = frame_of(session, "probe_scores", PROBE_SCORES.variables, probe=name).assign_coords({"class": classes})
        differing = model_differences(fitted, session.net) + _other_settings(fitted, frame.attrs)
        if origin := transferred("probe", differing, session.net, settings.transfer):
            frame.attrs["transfer"] = f"{origin} {frame.attrs.get('transfer', '')}".strip()
        _require_shape(probe, session)
        basis = basis_of(session.scorer.lens.unembedding, Record(fitted).vocabulary)
        if basis.is_centered and not fitted["center"]:
            raise TrajectoryError(MEAN_IS_LOST)
        mean_weight = 0.0 if fitted["center"] else basis.size**0.5
        sites = session.scope.wiring.sites.over("output", range(fitted["k"] + 1))

        def compute(rows: Array, tick: Tick) -> Variables:
            encoded = session.rows(rows)
            pairs = zip(encoded, session.plan.effects(encoded, session.runner), strict=True)
            jobs = [Job(tokens.ids, [tokens.position], effects[0], tokens.prompt.name) for tokens, effects in pairs]
            streams = torch.stack([outputs[:, 0] for (outputs,) in record(session.runner, jobs, [sites])])
            change = session.scorer.lens.features(streams).diff(dim=1)
            update = torch.cat([change @ basis.root, (change @ basis.mean_row)[..., None] * mean_weight], -1)
            probability = linear.probabilities(list(update.cpu().numpy().swapaxes(0, 1)))
            tick(len(rows))
            return {
                "probability": (("prompt", "class"), probability),
                "predicted": (("prompt",), classes[probability.argmax(1)]),
            }

        outline = Outline(frame, session.order(), session.lengths(), 8 * len(classes) + 60)
        return Task(outline, session.in_rounds(compute, lambda encoded: COPIES * session.runner.budget.stream))

    return run_task(model, settings, build)


def _tokenization(attrs: Mapping[str, Any]) -> dict[str, Any]:
    record = Record(attrs)
    return {**record.tokenization, "chat_date": record.chat_date}


def _settings(fitted: Mapping[str, Any], options: Mapping[str, Any]) -> Settings:
    """Those of the probe's run, but for the ones that are given."""
    lens = fitted["lens"] if fitted["lens"] in UNFITTED else "norm"
    inherited = {**_tokenization(fitted), "stack": fitted["stack"], "lens": lens}
    if not options.get("chat", True):
        inherited |= dict.fromkeys(OF_THE_TEMPLATE)
    return Settings.of({**inherited, **options})


def _inputs(attrs: Mapping[str, Any]) -> dict[str, str]:
    """By argument, all besides the model and the text that a run's updates depend on."""
    tokenization = _tokenization(attrs)
    inputs = {name: repr(tokenization.get(name)) for name in TOKEN_SETTINGS}
    return inputs | {"lens": repr(attrs["lens"]), "edits": f"[{', '.join(Record(attrs).edits)}]"}


def _other_settings(fitted: Mapping[str, Any], applied: Mapping[str, Any]) -> list[str]:
    then = _inputs(fitted)
    now = _inputs(applied)
    if "chat_date" not in fitted:  # it is known only where a template held it
        del then["chat_date"]
    lines = [f"with {name}={then[name]}, not {now[name]}" for name in then if then[name] != now[name]]
    if fitted["user_hooks"]:
        lines.append("under hooks on the model, which cannot be compared unless they are passed as tlt.Hook edits")
    elif applied["user_hooks"]:
        lines.append(f"without the hooks that are on {applied['user_hooks']}")
    return lines


def _require_shape(probe: xr.Dataset, session: Session) -> None:
    """Even on request, a probe needs updates of its own width, and enough of them."""
    n_tokens, width = session.scorer.lens.unembedding.weight.shape
    n_layers = session.net.n_layers
    fitted_width = probe.sizes["axis"] - 1
    if fitted_width != width or probe.attrs["k"] >= n_layers:
        raise TrajectoryError(
            f"The probe reads {probe.attrs['k']} updates of width {fitted_width}, but {session.net.name} has "
            f"{n_layers - 1} of width {width}."
        )
    if max(Record(probe).vocabulary or [0]) >= n_tokens:
        raise TrajectoryError(f"The probe's vocabulary= has tokens that {session.net.name} lacks.")

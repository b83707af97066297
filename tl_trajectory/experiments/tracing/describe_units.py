"""`describe_units`: where a neuron or a feature fires, and which tokens it promotes."""

import heapq
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Literal, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...analysis.reporting.shading import Described
from ...edits.activations import Ablate
from ...edits.features import Features
from ...edits.units import ByLayer, Unit, sites_of
from ...engine.jobs import Job
from ...engine.reading import Captured, Read, Reading
from ...errors import TrajectoryError, check_count
from ...lenses.belonging import identity_of
from ...models.loading.load_model import ModelOrName
from ...models.text.tokens import Encoded, Encoder
from ...models.wiring.capabilities import probe_ids
from ...models.wiring.hooks import Tap, evaluating, stop
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...readout.outcomes import token_texts
from ...results.provenance import provenance
from ...results.schema import Array, Layers, Variables, objects, with_variables
from ...work.options import UnitOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import progress_bar
from ..running import in_turn
from ..session import Session, open_session

N_CHECKED = 16  # texts on which a dictionary's fit is checked
BEFORE = 20  # tokens of a context ahead of its peak
AFTER = 4
# A peak's activation, its row's number, its text's id, and the ids and activations around it.
Context = tuple[float, int, str, Array, Array]


@takes_options
def describe_units(
    model: ModelOrName,
    texts: Prompts,
    component: Literal["mlp"] | Features,
    units: ByLayer | Layers,
    *,
    n: int = 8,
    row_tokens: int = 128,
    **options: Unpack[UnitOptions],
) -> xr.Dataset:
    """The contexts in which some neurons or features fire most, and the tokens that they promote and suppress.

    Over (unit, rank): the peak `activation` of a context, its text's id as `source`, and with `offset` each `token` and
    `token_activation` around it. Also the `promoted` and `suppressed` tokens, and the `promotion` and `suppression` of
    their logits for each unit of activation, at a final norm of scale 1. `firing_share` is the share of tokens at which
    a unit is above 0. In a notebook the result shows as shaded text, and `plot.units` draws it.

    Args:
        model: A decoder or an encoder; see `trace`.
        texts: The corpus. Every token counts but the first of each row, whose activations are an outlier.
        component: ``"mlp"`` for neurons, or `Features`.
        units: Neurons by layer, such as ``{3: [17, 40]}``, or the numbers of features.
        n: The contexts of each unit, each from another row; and as many tokens on each side.
        row_tokens: A decoder's texts are split into rows of this length. Nothing is dropped.
        **options: Those of `trace` for loading, tokens and batches, and `transfer`.

    Example:
        >>> described = tlt.describe_units(model, ["What is the sum?", "Mary is John."], "mlp", {1: [3, 4]}, n=2)
        >>> described.unit.values.tolist()
        ['1.3', '1.4']
    """
    check_count("n", n)
    check_count("row_tokens", row_tokens, 2)
    prompts = as_prompts(texts)
    settings = Settings.of(options, prompts)
    named = Ablate(component, units)
    with in_turn(model, settings) as model:
        sample = prompts[:: 1 + len(prompts) // N_CHECKED]
        in_rows = partial(Encoder.rows_of, row_tokens=row_tokens)
        session = open_session(model, sample, settings, tokenise=in_rows, components=[component])
        if n > (n_words := len(session.scorer.lens.unembedding.weight)):
            raise TrajectoryError(f"n={n} is more than the {n_words} tokens that a unit can promote. Ask for fewer.")
        chosen = named._units(session.scope)
        if session.net.single_step or any(
            unit.members is None or unit.sites[0].component.endswith("heads") for unit in chosen
        ):
            raise TrajectoryError(
                "describe_units takes neurons such as {3: [17]}, or features, of a stack that reads the text."
            )
        heaps, firing, n_tokens = _scan(session, prompts, chosen, n, row_tokens)
        rates = torch.cat([_logit_rates(session, component, unit) for unit in chosen])
    tokenizer = session.scope.encoder.tokenizer
    variables = _contexts(heaps, n)
    ids = variables["token"][1]
    variables["token"] = (variables["token"][0], np.where(ids < 0, "", token_texts(tokenizer, ids.clip(0))))
    for side, quantity, is_largest in (("promoted", "promotion", True), ("suppressed", "suppression", False)):
        extreme = rates.topk(n, largest=is_largest)
        variables[side] = (("unit", "rank"), token_texts(tokenizer, extreme.indices.numpy()))
        variables[quantity] = (("unit", "rank"), extreme.values.numpy())
    variables["firing_share"] = (("unit",), firing / n_tokens)
    names = objects(f"{unit.sites[0].layer}.{member}" for unit in chosen for member in unit.members or ())
    recorded = {**identity_of(session.net), **session.dictionary_attrs}
    attrs = provenance("units", None, **recorded, component=str(component), n_tokens=n_tokens)
    coords = {"unit": names, "rank": np.arange(n), "offset": np.arange(-BEFORE, AFTER + 1)}
    return with_variables(Described(coords=coords, attrs=attrs), variables)


def _scan(
    session: Session, prompts: Sequence[Prompt], units: Sequence[Unit], n: int, row_tokens: int
) -> tuple[list[list[Context]], Array, int]:
    """Each unit's best contexts, at how many tokens it is above 0, and the number of tokens."""
    n_units = sum(len(unit.members or ()) for unit in units)
    heaps: list[list[Context]] = [[] for _ in range(n_units)]
    firing = np.zeros(n_units)
    n_tokens = n_rows = 0
    n_at_once = max(1, session.runner.budget.variants // row_tokens)
    texts = progress_bar(prompts, "texts", session.settings.progress)
    rows = (row for text in texts for row in session.scope.encoder.rows_of([text], row_tokens) if len(row.ids) > 1)
    while some := list(islice(rows, n_at_once)):
        for row, values in zip(some, _activations(session, some, units), strict=True):
            n_rows += 1
            n_tokens += len(values) - 1
            firing += (values[1:] > 0).sum(0)
            peaks = 1 + values[1:].argmax(0)
            for heap, peak, own in zip(heaps, peaks, values.T, strict=True):
                if len(heap) < n or own[peak] > heap[0][0]:
                    around = slice(peak, peak + BEFORE + AFTER + 1)
                    ids = np.pad(row.ids, (BEFORE, AFTER), constant_values=-1)[around]
                    shown = np.pad(own, (BEFORE, AFTER), constant_values=np.nan)[around]
                    context = (float(own[peak]), -n_rows, str(row.prompt.id), ids, shown)
                    (heapq.heappush if len(heap) < n else heapq.heapreplace)(heap, context)
    if not n_tokens:
        raise TrajectoryError("No text has more than one token, and first tokens do not count. Give longer texts.")
    return heaps, firing, n_tokens


def _activations(session: Session, rows: Sequence[Encoded], units: Sequence[Unit]) -> list[Array]:
    """For each row, over (position, unit). The first position is NaN."""
    by_row: dict[int, Array] = {}

    def consume(captured: Captured) -> None:
        chosen = [captured.stack(str(number))[:, 0, unit.members] for number, unit in enumerate(units)]
        values = torch.cat(chosen, 1).float().cpu().numpy()
        for member, places in zip(captured.members, captured.places, strict=True):
            by_row[member] = np.pad(values[places], ((1, 0), (0, 0)), constant_values=np.nan)

    jobs = [Job(row.ids, range(1, len(row.ids)), name=row.prompt.name) for row in rows]
    session.runner.run(jobs, Reading({str(number): Read(unit.sites) for number, unit in enumerate(units)}, consume))
    return [by_row[number] for number in range(len(rows))]


def _contexts(heaps: Sequence[list[Context]], n: int) -> Variables:
    width = BEFORE + AFTER + 1
    absent: Context = (np.nan, 0, "", np.full(width, -1), np.full(width, np.nan))
    ranked = [[*sorted(heap, reverse=True), *[absent] * n][:n] for heap in heaps]
    variables: Variables = {}
    for name, place in {"activation": 0, "source": 2, "token": 3, "token_activation": 4}.items():
        values = np.array([[context[place] for context in own] for own in ranked], object if name == "source" else None)
        variables[name] = (("unit", "rank", "offset")[: values.ndim], values)
    return variables


def _logit_rates(session: Session, component: str | Features, unit: Unit) -> Tensor:
    """Over (member, vocabulary), centred.

    What a member writes is found by raising it, in a pass of the model itself.
    """
    net = session.net
    (site,) = unit.sites
    members = list(unit.members or ())
    (written,) = sites_of(session.scope, getattr(component, "component", component), site.layer)
    seen: list[Tensor] = []

    def raised(activation: Tensor, hook: object) -> Tensor:
        activation = activation.clone()
        rows = range(1, len(members) + 1)  # the first stays as it is
        at_last_token = [member - site.shape[0] for member in members]
        activation.view(len(members) + 1, -1)[rows, at_last_token] += 1
        return activation

    def keep(activation: Tensor, hook: object) -> None:
        seen.append(activation.reshape(len(members) + 1, 2, -1)[:, -1] * written.scale)

    with evaluating(net.modules):
        ids = probe_ids(net, 2).expand(len(members) + 1, -1).to(net.device)
        net.forward(ids, [Tap(site.point, raised), Tap(written.point, keep), Tap(written.point, stop)])
    unembedding = session.scorer.lens.unembedding
    return unembedding.rates(unembedding.widen(seen[0][1:]) - unembedding.widen(seen[0][:1]))

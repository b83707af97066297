"""`find_circuit`: a few edges that do what the whole model does, and how well they do on other prompts."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, NamedTuple, Unpack

import numpy as np
import xarray as xr

from ...analysis.causal.edge_sweep import edge_means
from ...analysis.causal.find_circuit import CIRCUIT
from ...edits.positions import Align
from ...edits.sources import Mean, Prompted, SourceRule, Sources, described, source_of
from ...errors import TrajectoryError, check_choice, check_count, check_flags, check_number, check_seed, listing, warn
from ...models.loading.load_model import Model, ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...results.schema import Array, Variables, as_integers, over, with_variables
from ...stats.independence import groups_of_prompts, held_out
from ...work.options import PoolingOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..running import working
from .scoring import estimates
from .searching import BATCH, Search
from .sizing import LARGEST_LEARNED, Circuits, Finder, Goal, doubling, of_sizes, smallest
from .study import Study
from .summing import summing_task

HELD_OUT = 0.2
MOST_FAITHFUL = 2  # a circuit can overshoot, but a larger target is a percentage
N_RANDOM = 3
MOST_SHOWN = 200  # kept edges whose estimate is stored for each held-out prompt


@takes_options
def find_circuit(
    model: ModelOrName,
    prompts: Prompts,
    *,
    sources: Sources | Literal["zeros", "mean", "paired"],
    size: int | Iterable[int] | None = None,
    faithfulness: float = 0.9,
    method: Literal["learned", "ranked"] = "learned",
    metric: MetricName | MetricFunction = "margin",
    test: tuple[Prompts, Sources] | None = None,
    align: Align | None = None,
    reference: Prompts | None = None,
    max_size: int | None = None,
    steps: int = 5,
    n_batches: int = 300,
    repeats: int = 0,
    control: bool = False,
    seed: int = 0,
    **options: Unpack[PoolingOptions],
) -> xr.Dataset:
    """Find the edges that keep the model's answer when all others carry the source's activations.

    Over `edge`: `kept`, and `mean_shift` as in `edge_sweep`. Over `size`, on held-out prompts and with intervals:
    `faithfulness`, which is 0 with no edge and 1 with all; `error`, the mean distance of a prompt's metric from the
    whole model's, in the same unit; `random_faithfulness` of as many random edges; and `complement_faithfulness`, for
    which only the circuit is patched. Pass the result to `Circuit`, `plot.circuit` or `plot.faithfulness`.

    Args:
        model: A decoder; see `trace`.
        prompts: See `edge_sweep`.
        sources: See `edge_sweep`.
        size: The number of edges. Of several, each is searched for, and the largest is kept.
        faithfulness: Without a size, the smallest circuit is kept that reaches this on the searched prompts.
        method: ``"learned"`` trains a mask over the edges of largest score, so it sees how they depend on each other.
            ``"ranked"`` takes the edges of largest integrated score as they are.
        metric: See `patch_sweep`.
        test: Held-out prompts and their sources. By default a fifth of `prompts` is held out.
        align: See `Ablate`.
        reference: The prompts of the mean; by default the searched ones.
        max_size: The largest circuit that is tried for `faithfulness`.
        steps: Of the integrated scores.
        n_batches: The length of a learned search, in batches of 8 prompts.
        repeats: Search so many times more, on resampled prompts. `kept_share` says how often each edge is kept.
        control: Also search among as many random candidates, which gives `random_search_faithfulness`.
        seed: For the split, the search and the random circuits.
        **options: See `trace`. With `out`, every finished search is stored.

    Example:
        >>> found = tlt.find_circuit(model, prompts, sources="zeros", metric="kl", size=40, method="ranked", steps=1)
        >>> int(found.kept.sum())
        40
    """
    check_seed(seed)
    check_choice("method", method, ("learned", "ranked"))
    check_flags(control=control)
    check_count("max_size", max_size, optional=True)
    check_count("steps", steps)
    check_count("n_batches", n_batches)
    check_count("repeats", repeats, 0)
    sizes = _sizes(size, faithfulness, max_size)
    prompts = as_prompts(prompts)
    settings = Settings.of(options, prompts)
    searched, tested = _split(prompts, sources, reference, test, seed, settings.groups)
    overlap = _overlap(searched[0], tested[0], settings.groups)
    measure = Metric.of(metric, [*searched[0], *tested[0]])
    n_batches = n_batches if method == "learned" else 0
    recorded = {
        "method": method,
        "steps": steps,
        "n_batches": n_batches,
        "searched": described(searched[0]),
        "seed": seed,
    }

    def prepare(model: Model) -> _Studies:
        study = Study(model, *searched, align, measure, settings)
        held = Study(model, *tested, align, measure, settings)
        if max([0, *sizes]) > study.graph.n_edges:
            raise TrajectoryError(
                f"size={sizes[-1]} is more than the {study.graph.n_edges:,} edges of {study.session.net.name}."
            )
        search = Search(study, np.arange(len(study.session.prompts)), seed)
        return _Studies(search, study.frame(CIRCUIT, **recorded), held)

    def scoring(own: _Studies) -> Task:
        n_edges = own.search.study.graph.n_edges
        learned_sizes = sizes or doubling(min(max_size or n_edges, n_edges, LARGEST_LEARNED))
        n_searches = len(learned_sizes) + repeats + control
        note = f". Up to {n_searches} search(es) follow, each of about {3 * BATCH * n_batches:,}." * bool(n_batches)
        return summing_task(own.search.study, own.frame, np.arange(n_edges), steps, note)

    with working(model, settings, prepare, CIRCUIT.name) as work:
        sums = work.phase("scores", scoring)["sums"].values.sum(0)
        scores = sums[1]

        def searching(name: str, goals: Sequence[Goal]) -> xr.Dataset:
            return work.phase(name, lambda own: Finder(own.search, scores, steps, n_batches).task(own.frame, goals))

        outcome: dict[str, object] = {**recorded, **overlap, "control": int(control)}
        if sizes:
            circuits = of_sizes(searching, sizes)
            chosen = sizes[-1]
        else:
            circuits, chosen, is_reached = smallest(searching, faithfulness, min(max_size or len(scores), len(scores)))
            outcome |= {"target_faithfulness": faithfulness, "reached": int(is_reached)}
        by_edge = edge_means(sums) | {"kept": (("edge",), np.isin(np.arange(len(scores)), circuits[chosen]))}
        if repeats:
            kept = searching("repeats", [Goal(chosen, repeat) for repeat in range(1, 1 + repeats)])["edges"].values
            by_edge["kept_share"] = (("edge",), np.bincount(kept.ravel(), minlength=len(scores)) / repeats)
        among_random = searching("control", [Goal(chosen, among_random=True)])["edges"].values[0] if control else None

        def testing(own: _Studies) -> Task:
            frame = own.held.frame(CIRCUIT, chosen_size=chosen, rounding_floor=own.search.study.floor, **outcome)
            frame = with_variables(frame.assign_coords(edge=own.held.graph.names(), size=sorted(circuits)), by_edge)
            return _testing(own.held, frame, circuits, among_random, seed)

        return work.result(testing)


class _Studies(NamedTuple):
    """The searched prompts with their frame, and the held-out ones."""

    search: Search
    frame: xr.Dataset
    held: Study


def _sizes(size: int | Iterable[int] | None, faithfulness: float, max_size: int | None) -> list[int]:
    check_number("faithfulness", faithfulness, above=0)
    if faithfulness > MOST_FAITHFUL:
        raise TrajectoryError(f"faithfulness={faithfulness} is a share of the whole model's effect, such as 0.9.")
    if size is None:
        return []
    sizes = sorted(set(as_integers("size", size)))
    if not sizes:
        raise TrajectoryError("size= is empty. Give a number of edges, or leave it out.")
    check_count("size", sizes[0])
    if max_size and sizes[-1] > max_size:
        raise TrajectoryError(f"size={sizes[-1]} is above max_size={max_size}, which is for a search without a size.")
    return sizes


def _overlap(searched: list[Prompt], tested: list[Prompt], field: str | None) -> dict[str, int]:
    """The attribute that counts the tested prompts whose group is searched too, if there are any."""
    groups = groups_of_prompts([*searched, *tested], field)
    is_seen = np.isin(groups[len(searched) :], groups[: len(searched)])
    seen = [prompt.id for prompt, own in zip(tested, is_seen, strict=True) if own]
    if not seen:
        return {}
    warn(
        f"{len(seen)} prompt(s) of test= are searched too, or share an item with one that is, so the faithfulness is "
        f"that of searched prompts: {listing(seen)}."
    )
    return {"n_searched_too": len(seen)}


def _split(
    prompts: list[Prompt],
    sources: Sources,
    reference: Prompts | None,
    test: tuple[Prompts, Sources] | None,
    seed: int,
    field: str | None,
) -> list[tuple[list[Prompt], SourceRule]]:
    """The searched and the held-out prompts, each with their source."""
    if test is None:
        is_held = held_out(groups_of_prompts(prompts, field), HELD_OUT, seed, [prompt.text for prompt in prompts])
        searched = [own for own, held in zip(prompts, is_held, strict=True) if not held]
        tested = [own for own, held in zip(prompts, is_held, strict=True) if held]
        source = source_of(sources, reference, prompts)
        if isinstance(source, Prompted):
            source = Prompted({str(id): own for id, (own,) in source.of(prompts).items()})
        elif isinstance(source, Mean) and reference is None:
            source = Mean(tuple(searched))
        return [(searched, source), (tested, source)]
    if not (isinstance(test, tuple) and len(test) == 2):
        raise TrajectoryError("test= takes a pair in round brackets: the held-out prompts, and their sources.")
    tested = as_prompts(test[0])
    held_source = source_of(test[1], None, tested)
    if isinstance(held_source, Mean):
        held_source = source_of("mean", reference, prompts)
    return [(prompts, source_of(sources, reference, prompts)), (tested, held_source)]


def _testing(study: Study, frame: xr.Dataset, circuits: Circuits, among_random: Array | None, seed: int) -> Task:
    """Each held-out prompt's metric under every circuit, its complement and random ones."""
    session = study.session
    rng = np.random.default_rng(seed)
    rewirings = [study.only([]), study.only([] if among_random is None else among_random)]
    for size in sorted(circuits):
        randoms: Sequence[Array] = [rng.permutation(study.graph.n_edges)[:size] for _ in range(N_RANDOM)]
        rewirings += [study.only(circuits[size]), study.only(circuits[size], keeps=False), *map(study.only, randoms)]
    shown = circuits[frame.attrs["chosen_size"]][:MOST_SHOWN]
    steps = frame.attrs["steps"]

    def compute(rows: Array, tick: Tick) -> Variables:
        pairs = study.pairs(rows, with_own=True)
        full = pairs.prompts.before
        values = full[:, None] + pairs.shifts(rewirings)
        by_size = values[:, 2:].reshape(len(rows), len(circuits), -1)
        variables = over(("prompt",), final_metric=full, empty_metric=values[:, 0])
        variables |= over(("prompt", "size"), circuit_metric=by_size[..., 0], complement_metric=by_size[..., 1])
        variables["random_metric"] = (("prompt", "size"), by_size[..., 2:].mean(-1))
        variables["shift"] = (("prompt", "kept_edge"), estimates(pairs, shown, steps).cpu().double().numpy())
        if among_random is not None:
            variables["random_search_metric"] = (("prompt",), values[:, 1])
        tick(len(rows))
        return variables

    frame = frame.assign_coords(kept_edge=study.graph.names(shown))
    outline = Outline(frame, session.order(), session.lengths() * len(rewirings), 8 * (len(rewirings) + len(shown)))
    return Task(outline, session.in_rounds(compute, partial(study.held, steps=steps), len(rewirings)))

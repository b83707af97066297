"""`find_circuit`: a few edges that do what the whole model does, and how well they do on other prompts."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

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
from ...results.schema import Array, Variables, as_integers, fill, objects, with_variables
from ...results.storage.folder import RunFolder
from ...stats.independence import count, groups_of_prompts, held_out
from ...work.settings import FOR_SEARCHES, Settings, takes_options
from ...work.stages import Stages
from ...work.tasks import Outline, Task, Tick
from ..baselines import refuse_other_work
from ..running import run_task
from .scoring import TOKENS_AT_ONCE, estimates
from .searching import BATCH, Search
from .sizing import LARGEST_LEARNED, Circuits, Finder, doubling
from .study import Study

HELD_OUT = 0.2
MOST_FAITHFUL = 2  # a circuit can overshoot, but a larger target is a percentage
N_RANDOM = 3
MOST_SHOWN = 200  # kept edges whose estimate is stored for each held-out prompt


@takes_options(FOR_SEARCHES)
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
    **options: object,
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
    for name, number in {"max_size": max_size, "steps": steps, "n_batches": n_batches}.items():
        check_count(name, number)
    for name, number in {"repeats": repeats, "seed": seed}.items():
        check_count(name, number, 0)
    sizes = _sizes(size, faithfulness, max_size)
    prompts = as_prompts(prompts)
    settings = Settings.of(options, prompts, FOR_SEARCHES)
    searched, tested = _split(prompts, sources, reference, test, seed, settings.groups)
    overlap = _overlap(searched[0], tested[0], settings.groups)
    measure = Metric.of(metric, [*searched[0], *tested[0]])
    folder = None if settings.out is None else RunFolder(settings.out)
    if folder:
        refuse_other_work(folder, CIRCUIT.name, settings.overwrite)
    n_batches = n_batches if method == "learned" else 0
    recorded = {
        "method": method,
        "steps": steps,
        "n_batches": n_batches,
        "searched": described(searched[0]),
        "seed": seed,
    }

    def build(model: Model) -> Task:
        study = Study(model, *searched, align, measure, settings)
        held = Study(model, *tested, align, measure, settings)
        n_edges = len(study.graph.names)
        if max([0, *sizes]) > n_edges:
            raise TrajectoryError(f"size={sizes[-1]} is more than the {n_edges:,} edges of {study.session.net.name}.")
        largest = min(max_size or n_edges, n_edges)
        if settings.progress:
            n_searches = (len(sizes) or len(doubling(min(largest, LARGEST_LEARNED)))) + repeats + control
            print(_work(study, steps, n_batches, n_searches, repeats), file=sys.stderr)
        rows = np.arange(len(study.session.prompts))
        searches = folder.path / "search" if folder else None
        stages = Stages(searches, study.frame(CIRCUIT, **recorded).attrs, settings.overwrite)
        finder = Finder(Search(study, rows, seed), stages, steps, n_batches)
        if sizes:
            circuits = finder.of_sizes(sizes)
            chosen = sizes[-1]
            target = {}
        else:
            circuits, chosen, is_reached = finder.smallest(faithfulness, largest)
            target = {"target_faithfulness": faithfulness, "reached": int(is_reached)}
        frame = held.frame(CIRCUIT, chosen_size=chosen, rounding_floor=study.floor, **recorded, **target, **overlap)
        by_edge = edge_means(finder.sums) | {"kept": (("edge",), np.isin(np.arange(n_edges), circuits[chosen]))}
        if repeats:
            by_edge["kept_share"] = (("edge",), _kept_share(finder, chosen, repeats))
        frame = with_variables(frame.assign_coords(edge=study.graph.names, size=sorted(circuits)), by_edge)
        among_random = finder.order(chosen, among_random=True)[:chosen] if control else None
        return _testing(held, frame, circuits, among_random, seed)

    return run_task(model, settings, build)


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
    is_mean = isinstance(test[1], str) and test[1] == "mean"
    held_reference = (prompts if reference is None else reference) if is_mean else None
    return [(prompts, source_of(sources, reference, prompts)), (tested, source_of(test[1], held_reference, tested))]


def _work(study: Study, steps: int, n_batches: int, n_searches: int, repeats: int) -> str:
    n_scoring = (1 + repeats) * len(study.session.prompts) * (2 + 2 * steps * study.n_routes(steps))
    note = f"Scoring {len(study.graph.names):,} edges takes at most the work of {n_scoring:,} forward passes."
    searching = f" Up to {n_searches} search(es) follow, each of about {3 * BATCH * n_batches:,}."
    return note + searching * bool(n_batches)


def _kept_share(finder: Finder, size: int, repeats: int) -> Array:
    search = finder.search
    groups = search.study.groups
    counts = np.zeros(len(search.study.graph.names))
    for seed in range(search.seed + 1, search.seed + 1 + repeats):
        drawn = np.random.default_rng(seed).choice(count(groups), count(groups))
        resampled = np.concatenate([np.flatnonzero(groups == group) for group in drawn])
        counts[replace(finder, search=Search(search.study, resampled, seed, search.gap)).order(size)[:size]] += 1
    return counts / repeats


def _testing(study: Study, frame: xr.Dataset, circuits: Circuits, among_random: Array | None, seed: int) -> Task:
    """Each held-out prompt's metric under every circuit, its complement and random ones."""
    session = study.session
    rng = np.random.default_rng(seed)
    rewirings = [study.only([]), study.only([] if among_random is None else among_random)]
    for size in sorted(circuits):
        randoms: Sequence[Array] = [rng.permutation(len(study.graph.names))[:size] for _ in range(N_RANDOM)]
        rewirings += [study.only(circuits[size]), study.only(circuits[size], keeps=False), *map(study.only, randoms)]
    shown = circuits[frame.attrs["chosen_size"]][:MOST_SHOWN]

    def compute(rows: Array, tick: Tick) -> Variables:
        variables: Variables = {}
        for places in session.rounds(rows, TOKENS_AT_ONCE):
            pairs = study.pairs(rows[places], with_own=True)
            values = pairs.values(rewirings)
            by_size = values[:, 2:].reshape(len(places), len(circuits), -1)
            own: Variables = {
                "final_metric": (("prompt",), pairs.full),
                "empty_metric": (("prompt",), values[:, 0]),
                "circuit_metric": (("prompt", "size"), by_size[..., 0]),
                "complement_metric": (("prompt", "size"), by_size[..., 1]),
                "random_metric": (("prompt", "size"), by_size[..., 2:].mean(-1)),
                "shift": (("prompt", "kept_edge"), estimates(pairs, shown, frame.attrs["steps"])),
            }
            if among_random is not None:
                own["random_search_metric"] = (("prompt",), values[:, 1])
            fill(variables, len(rows), places, own)
            tick(len(places))
        return variables

    frame = frame.assign_coords(kept_edge=objects(study.graph.names[shown]))
    return Task(
        Outline(frame, session.order(), session.lengths() * len(rewirings), 8 * (len(rewirings) + len(shown))), compute
    )

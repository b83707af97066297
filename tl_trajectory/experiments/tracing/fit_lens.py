"""`fit_lens`: a tuned lens for any model that can be traced."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from ...analysis.catalog import warned
from ...analysis.decisions.fit_lens import fit_statistics
from ...engine.jobs import Job
from ...engine.layouts.tree_paths import shared_length
from ...engine.recording import record
from ...errors import TrajectoryError, check_choice, check_count, check_seed
from ...lenses.belonging import identity_of
from ...lenses.lens import Lens, require_published_weights
from ...lenses.translators import Moments, block_groups, divergences, refined
from ...lenses.tuned import TunedLens
from ...models.loading.load_model import ModelOrName
from ...models.network import Network
from ...models.text.tokens import Encoded, Encoder
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...results.provenance import provenance
from ...results.schema import Array, objects
from ...stats.independence import count, groups_of_prompts, linked, with_group_count
from ...work.options import PassOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import progress_bar
from ..running import in_turn
from ..session import Session, open_session

HELD_OUT_SHARE = 0.1
MOST_TESTED = 1024  # tokens, each of which costs the whole vocabulary at every layer
TOKENS_PER_STEP = 256
ENOUGH = 4  # tokens for each dimension of the stream
FittedAt = Literal["all", "decision"]


@takes_options
def fit_lens(
    model: ModelOrName,
    texts: Prompts,
    *,
    test: Prompts | None = None,
    positions: FittedAt = "all",
    steps: int = 0,
    row_tokens: int = 128,
    seed: int = 0,
    **options: Unpack[PassOptions],
) -> TunedLens:
    """Fit a lens that predicts the last block's output from each earlier stream. Pass it as ``lens=``.

    It is ridge regression toward the plain lens, in flat memory. ``lens.fit`` has, by layer,
    KL(final ‖ lens) on held-out text beside the plain lens's. ``lens.save(folder)`` writes the ``tuned-lens`` format.
    A fitted lens is a probe: it can show what a layer holds before the model uses it.

    Args:
        model: See `trace`.
        texts: Texts or prompts, of the kind on which the lens will be used. Answers are ignored.
        test: Held-out texts; by default a tenth of the groups of `texts`. With fewer than ten, a long text is
            divided by its rows. At most 1,024 held-out tokens are scored.
        positions: ``"all"`` tokens, or only each prompt's ``"decision"``, which is all that T5's decoder has.
            A decoder's first token is left out, and an opening that texts share counts once.
        steps: Of further descent on the KL divergence itself, each on 256 tokens.
        row_tokens: For a decoder, a text without options is split into rows of this length. Nothing is dropped.
        seed: For the held-out texts and the descent.
        **options: Those of `trace` for loading, tokens and batches.

    Example:
        >>> lens = tlt.fit_lens(model, prompts)
        >>> table = tlt.summary(lens.fit)
        >>> tuned = tlt.trace(model, prompts, lens=lens)
    """
    check_seed(seed)
    check_choice("positions", positions, ("all", "decision"))
    check_count("steps", steps, 0)
    check_count("row_tokens", row_tokens, 2)
    prompts_by_use = [as_prompts(texts), [] if test is None else as_prompts(test)]
    settings = Settings.of(options, prompts_by_use[0])
    rng = np.random.default_rng(seed)
    rows: list[list[Encoded]] = []

    def tokenise(encoder: Encoder, _: object) -> list[Encoded]:
        rows.extend(encoder.rows_of(prompts, row_tokens if positions == "all" else None) for prompts in prompts_by_use)
        return rows[0] + rows[1]

    with in_turn(model, settings) as model:
        net = Network(model, settings.stack)
        require_published_weights(net, "fit_lens")
        session = open_session(net, prompts_by_use[0], settings, tokenise=tokenise)
        last = 0 if test is None else 1
        groups = _groups_of_rows(rows[last], prompts_by_use[last], settings.groups)
        trained, tested = _jobs(net, _split(rows[0], groups, rng) if test is None else rows, positions)
        drawn = [_drawn(trained, rng) for _ in range(steps)]
        weights, biases = _translators(session, list(_chunks(trained, session.runner.budget.reads)), drawn)
        lens = TunedLens(net.name, weights, biases)
        tested = _thinned(tested, MOST_TESTED, rng)
        of_jobs = np.array([groups[job.ids.tobytes()] for job in tested])
        fit = _fit(session, Lens.of(net, lens), tested, of_jobs, sum(len(job.reads) for job in trained))
    return replace(lens, fit=warned(fit.assign_attrs(steps=steps, positions=positions, seed=seed)))


def _translators(
    session: Session, chunks: Sequence[Sequence[Job]], steps: Sequence[Sequence[Job]]
) -> tuple[Tensor, Tensor]:
    """Every block's weight and bias, on the CPU. The texts run once for each group of blocks."""
    unembedding = session.scorer.lens.unembedding
    width = session.net.model.cfg.d_model
    groups = block_groups(session.net.n_layers, width, unembedding.bias.device)
    weights = []
    biases = []
    with progress_bar(range(len(groups) * (len(chunks) + len(steps))), "batches", session.settings.progress) as bar:

        def batches(all_jobs: Sequence[Sequence[Job]], blocks: range) -> Iterator[Tensor]:
            for jobs in all_jobs:
                yield _streams(session, jobs)[:, [*blocks, -1]]
                bar.update()

        for blocks in groups:
            moments = Moments(len(blocks), width, unembedding.bias)
            for streams in batches(chunks, blocks):
                moments.add(streams)
            translators = [moments.translator(place) for place in range(len(blocks))]
            del moments
            if steps:
                translators = refined(translators, unembedding, batches(steps, blocks), len(steps))
            weights += [translator.weight.cpu() for translator in translators]
            biases += [translator.bias.cpu() for translator in translators]
    return torch.stack(weights), torch.stack(biases)


def _groups_of_rows(rows: list[Encoded], prompts: list[Prompt], field: str | None) -> dict[bytes, int]:
    """The group of each distinct row, by its tokens."""
    of_prompts = pd.Series(groups_of_prompts(prompts, field), [prompt.id for prompt in prompts])
    of_rows = of_prompts[[row.prompt.id for row in rows]]
    has_few = count(of_prompts.to_numpy()) < 1 / HELD_OUT_SHARE
    part = of_rows.groupby(level=0).cumcount() if has_few else 0
    tokens = [row.ids.tobytes() for row in rows]
    groups = linked((of_rows + part * len(prompts)).to_numpy(), pd.factorize(objects(tokens))[0])
    return dict(zip(tokens, groups, strict=True))


def _split(rows: list[Encoded], groups: dict[bytes, int], rng: np.random.Generator) -> list[list[Encoded]]:
    """The rows to fit on, and those that are held out."""
    n_groups = max(groups.values()) + 1
    n_held_out = min(max(1, round(HELD_OUT_SHARE * n_groups)), MOST_TESTED)
    held_out = set(rng.permutation(n_groups)[:n_held_out])
    return [[row for row in rows if (groups[row.ids.tobytes()] in held_out) == is_held] for is_held in (False, True)]


def _jobs(net: Network, rows_by_use: list[list[Encoded]], positions: FittedAt) -> list[list[Job]]:
    """Jobs that read each distinct stream once, so that none which is tested was fitted on."""
    seen: list[Array] = []
    jobs: list[list[Job]] = [[], []]
    for own_jobs, rows in zip(jobs, rows_by_use, strict=True):
        for row in sorted(rows, key=lambda row: row.ids.tobytes()):
            place = bisect_left(seen, row.ids.tobytes(), key=np.ndarray.tobytes)
            neighbours = seen[max(0, place - 1) : place + 1]
            if any(np.array_equal(row.ids, other) for other in neighbours):
                continue
            seen.insert(place, row.ids)
            n_shared = [shared_length(row.ids[:, None], other[:, None]) for other in neighbours]
            first = max([1, *n_shared]) if net.causal else 0
            reads = [row.position] if positions == "decision" else range(first, net.n_positions(len(row.ids)))
            if reads:
                own_jobs.append(Job(row.ids, reads, name=row.prompt.name))
    if not all(jobs):
        raise TrajectoryError(
            f"No token is left to {'test' if jobs[0] else 'fit'} the lens on. Give more texts, and different ones."
        )
    return jobs


def _chunks(jobs: Sequence[Job], n_tokens: int) -> Iterator[Sequence[Job]]:
    start = n_read = 0
    for end, job in enumerate(jobs, 1):
        n_read += len(job.reads)
        if n_read >= n_tokens or end == len(jobs):
            yield jobs[start:end]
            start = end
            n_read = 0


def _drawn(jobs: Sequence[Job], rng: np.random.Generator) -> list[Job]:
    """The jobs of one step."""
    drawn = [jobs[index] for index in rng.choice(len(jobs), min(len(jobs), TOKENS_PER_STEP), replace=False)]
    return _thinned(next(_chunks(drawn, TOKENS_PER_STEP)), TOKENS_PER_STEP, rng)


def _thinned(jobs: Sequence[Job], most: int, rng: np.random.Generator) -> list[Job]:
    """The same jobs, with a random few of their reads."""
    ends = np.cumsum([len(job.reads) for job in jobs])
    is_kept = np.split(rng.permutation(ends[-1]) < most, ends[:-1])
    pairs = zip(jobs, is_kept, strict=True)
    return [replace(job, reads=np.array(job.reads)[mask].tolist()) for job, mask in pairs if mask.any()]


def _streams(session: Session, jobs: Sequence[Job]) -> Tensor:
    """The embeddings and every block's output, over (read, 1 + layer, d)."""
    sites = session.scope.wiring.sites
    recorded = record(session.runner, jobs, [(sites.at("input", 0),), sites.of("output")])
    return torch.cat([torch.cat(tuple(stacks)).transpose(0, 1) for stacks in recorded]).to(session.net.device)


def _fit(session: Session, lens: Lens, tested: list[Job], groups: Array, n_trained: int) -> xr.Dataset:
    outputs = _streams(session, tested)[:, 1:]
    plain = session.scorer.lens
    chunks = outputs.split(session.runner.budget.at_once(len(plain.unembedding.weight)))
    lenses = (replace(lens, unembedding=plain.unembedding), plain)
    kl, plain_kl = (torch.cat([divergences(own, chunk) for chunk in chunks]).cpu().numpy() for own in lenses)
    of_tokens = np.repeat(groups, [len(job.reads) for job in tested])
    width = outputs.shape[-1]
    doubts = []
    if n_trained < ENOUGH * width:
        doubts.append(
            f"The lens was fitted on {n_trained:,} tokens, which is too few for a stream of {width:,} dimensions. "
            f"Fit it on at least {ENOUGH * width:,}, and better {20 * width:,}."
        )
    if kl.mean() > plain_kl.mean():
        doubts.append("On held-out text the fitted lens is worse than the plain one. Fit it on more, or with steps=.")
    net = session.net
    settings = {**identity_of(net), "lens": lens.name}
    attrs = provenance("lens_fit", None, n_tokens=n_trained, n_tested=len(kl), doubts=json.dumps(doubts), **settings)
    fit = xr.Dataset(fit_statistics(kl, plain_kl, of_tokens), {"layer": np.arange(net.n_layers)}, attrs)
    return with_group_count(fit, groups)

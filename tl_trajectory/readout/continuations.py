"""The scorers of whole choices and of open answers. Both need the whole vocabulary, a slice at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..lenses.lens import Streams
from ..models.unembedding import Unembedding
from ..results.schema import Array
from .scorers import Part, Scorer, Scores


def _log_sum_exp(logits: Tensor) -> Tensor:
    """It overwrites the logits, which saves most of its time."""
    largest = logits.detach().amax(-1, keepdim=True)
    return logits.sub_(largest).exp_().sum(-1).log() + largest[:, 0]


def _feature_chunks(scorer: Scorer, streams: Streams, reads: Tensor, first: int) -> Iterator[tuple[slice, Tensor]]:
    """Features of some of `reads` at a time, over (read, layer, features)."""
    step = max(1, scorer.budget.reads // streams.shape[1])
    for start in range(0, len(reads), step):
        chunk = slice(start, start + step)
        yield chunk, scorer.lens.features(streams[reads[chunk].to(streams.device)], first)


def _own_logits(
    unembedding: Unembedding, features: Tensor, tokens: Int[Tensor, " read"]
) -> Float[Tensor, "read layer"]:
    products = (features * unembedding.rows(tokens)[:, None]).sum(-1)
    return unembedding.capped(products + unembedding.bias[tokens, None])


@dataclass(frozen=True)
class _Targets:
    """Every token that a batch scores, with its part and with the read that predicts it."""

    owners: Array
    reads: Array
    tokens: Array

    @classmethod
    def of(cls, parts: Sequence[Part], places: Sequence[Array]) -> "_Targets":
        tokens = [part.encoded.continuations[part.number].targets for part in parts]
        owners = np.repeat(np.arange(len(parts)), list(map(len, tokens)))
        return cls(owners, np.concatenate([of_part[1:] for of_part in places]), np.concatenate(tokens))

    def by_part(self, values: Tensor, filling: float) -> Tensor:
        """Values over (target, ...) as (part, token, ...)."""
        place = np.arange(len(self.owners)) - np.searchsorted(self.owners, self.owners)
        table = values.new_full((self.owners[-1] + 1, place.max() + 1, *values.shape[1:]), filling)
        index = (torch.as_tensor(self.owners, device=values.device), torch.as_tensor(place, device=values.device))
        return table.index_put(index, values)


def _log_probabilities(
    scorer: Scorer, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int
) -> Float[Tensor, "part layer"]:
    """The sum over each answer's tokens, with the true earlier ones fed."""
    unembedding = scorer.lens.unembedding
    device = unembedding.weight.device
    targets = _Targets.of(parts, places)
    distinct, which = np.unique(targets.reads, return_inverse=True)
    log_probability = torch.zeros(len(which), streams.shape[1], dtype=unembedding.bias.dtype, device=device)
    for chunk, features in _feature_chunks(scorer, streams, torch.as_tensor(distinct), first):
        partial_sums = [_log_sum_exp(logits) for _, logits in unembedding.logit_slices(features.flatten(0, 1))]
        normaliser = unembedding.widen(torch.stack(partial_sums)).logsumexp(0).view(features.shape[:2])
        within = np.flatnonzero((chunk.start <= which) & (which < chunk.stop))
        rows = torch.as_tensor(which[within] - chunk.start, device=device)
        logits = _own_logits(unembedding, features[rows], torch.as_tensor(targets.tokens[within], device=device))
        log_probability[torch.as_tensor(within, device=device)] = logits - normaliser[rows]
    return targets.by_part(log_probability, 0).sum(1)


class WholeScorer(Scorer):
    """A choice's score is the log-probability of its whole text."""

    answers = "whole"

    def score(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int = 0, details: bool = False
    ) -> Scores:
        total = _log_probabilities(self, parts, places, streams, first).float()
        is_own = np.arange(self.width) == np.array([[part.number] for part in parts])
        is_scored = torch.as_tensor(is_own, device=total.device)[:, None]
        return {"score": torch.where(is_scored, total[..., None], torch.nan)}


class OpenScorer(Scorer):
    """The two scores are the logits of the answer's weakest token and of the best other token in its place.

    The details are `answer_rank`, `answer_log_probability`, and that other token as `competitor_id`.
    """

    answers = "open"

    def score(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int = 0, details: bool = False
    ) -> Scores:
        unembedding = self.lens.unembedding
        targets = _Targets.of(parts, places)
        tokens = torch.as_tensor(targets.tokens, device=unembedding.weight.device)
        chunks = _feature_chunks(self, streams, torch.as_tensor(targets.reads), first)
        results = [_against_all(unembedding, features, tokens[chunk], details) for chunk, features in chunks]
        by_token = {name: torch.cat([result[name] for result in results]) for name in results[0]}
        weakest = targets.by_part(by_token["own"] - by_token["other"], torch.inf).argmin(1, keepdim=True)

        def at_weakest(name: str) -> Tensor:
            return targets.by_part(by_token[name], 0).gather(1, weakest)[:, 0]

        scores = {"score": torch.stack([at_weakest("own"), at_weakest("other")], -1).float()}
        if details:
            scores["answer_rank"] = targets.by_part(by_token["rank"], 0).amax(1).int()
            scores["answer_log_probability"] = targets.by_part(by_token["log_probability"], 0).sum(1).float()
            scores["competitor_id"] = at_weakest("other_id")
        return scores

    def log_probabilities(self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, layer: int) -> Tensor:
        return _log_probabilities(self, parts, places, streams, layer).expand(-1, self.width)


def _against_all(unembedding: Unembedding, features: Tensor, tokens: Tensor, details: bool) -> Scores:
    """For one token at each read, over (read, layer): its logit, and how it stands among the others."""
    shape = features.shape[:2]
    own_logits = _own_logits(unembedding, features, tokens).flatten()
    own_ids = tokens.repeat_interleave(shape[1])[:, None]
    bests = []
    best_ids = []
    ranks = []
    partial_sums = []
    for start, logits in unembedding.logit_slices(features.flatten(0, 1)):
        column = (own_ids - start).clamp(0, logits.shape[1] - 1)
        removal = torch.where(column == own_ids - start, -torch.inf, 0).to(logits.dtype)
        others = logits.scatter_add_(1, column, removal)
        if not details:
            bests.append(others.amax(-1))
            continue
        best = others.max(-1)
        bests.append(best.values)
        best_ids.append(best.indices + start)
        ranks.append((others > own_logits.to(logits.dtype)[:, None]).sum(-1, dtype=torch.int32))
        partial_sums.append(_log_sum_exp(others).nan_to_num(-torch.inf))  # a slice may hold the answer alone
    other = torch.stack(bests).max(0)
    result = {"own": own_logits.to(other.values.dtype), "other": other.values}
    if details:
        result["other_id"] = torch.stack(best_ids).gather(0, other.indices[None])[0]
        result["rank"] = torch.stack(ranks).sum(0)
        result["log_probability"] = own_logits - torch.stack(
            [own_logits, *map(unembedding.widen, partial_sums)]
        ).logsumexp(0)
    return {name: values.view(shape) for name, values in result.items()}

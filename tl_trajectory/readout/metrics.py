"""How the effect of a change is measured: one number for each pass, at the last layer.

A prompt's passes may run in different batches. So a metric first gives each pass's `terms`, which are merged by
prompt, and then the `value` of those. Both steps are differentiable.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..edits.fingerprints import fingerprint
from ..engine.reading import LAST, Captured
from ..errors import TrajectoryError, check_arguments, check_choice
from ..lenses.lens import Streams
from ..prompts.prompt import Prompt
from ..results.schema import Array
from .scorers import Part, Scorer
from .sheets import own_places
from .vocabulary import kl_divergence

MetricName = Literal["margin", "probability", "log_probability", "probability_difference", "kl"]
MetricFunction = Callable[[Tensor, list[Prompt]], Tensor]
Terms = Float[Tensor, "row option"]
# Takes the metric of some changes, and the numbers of those, and gives what is summed.
Loss = Callable[[Tensor, list[int]], Tensor]


class Metric:
    """The margin, and the base of the other metrics."""

    name = "margin"

    @staticmethod
    def of(choice: MetricName | MetricFunction, prompts: Sequence[Prompt]) -> "Metric":
        """The user's argument, once it is known to have a meaning for these prompts."""
        if callable(choice):
            return _Function(choice)
        check_choice("metric", choice, get_args(MetricName))
        if choice == "kl":
            return _Divergence()
        for prompt in prompts:
            if prompt.answer_kind == "none":
                raise TrajectoryError(
                    f'{prompt.name} has no options and no answer, so it has no {choice}. Try metric="kl".'
                )
            if prompt.answer_kind == "open" and choice == "probability_difference":
                raise TrajectoryError(
                    f'{prompt.name} has an open answer, and so no other options. Use metric="probability".'
                )
        return Metric() if choice == "margin" else _Probability(choice)

    def terms(
        self, bound: "BoundMetric", parts: Sequence[Part], places: Sequence[Array], streams: Streams
    ) -> Terms | None:
        """What these passes add to their prompts' rows, with NaN elsewhere; None where the scores serve."""
        return None

    def value(self, terms: Terms, target: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        """The metric of each row, for the option that it follows."""
        own, others = _split(terms, target)
        return own - others.max(-1).values


def _split(terms: Terms, target: Tensor) -> tuple[Tensor, Tensor]:
    """The target's term, and the others with −∞ in its place and in that of absent options."""
    others = terms.nan_to_num(-torch.inf).scatter(1, target[:, None], -torch.inf)
    return terms.gather(1, target[:, None])[:, 0], others


class _Probability(Metric):
    """Its terms are the options' log-probabilities."""

    def __init__(self, name: str) -> None:
        self.name = name

    def terms(
        self, bound: "BoundMetric", parts: Sequence[Part], places: Sequence[Array], streams: Streams
    ) -> Terms | None:
        return bound.scorer.log_probabilities(parts, places, streams, bound.last)

    def value(self, terms: Terms, target: Tensor) -> Tensor:
        own, others = _split(terms, target)
        if self.name == "log_probability":
            return own
        return own.exp() - (others.exp().sum(-1) if self.name == "probability_difference" else 0)


class _OfLogits(Metric):
    """A function of the logits at the decision. Where those depend on the answer that is fed, it is their mean."""

    def of_logits(
        self, bound: "BoundMetric", parts: Sequence[Part], logits: Float[Tensor, "part vocabulary"]
    ) -> Tensor:
        raise NotImplementedError

    def terms(self, bound: "BoundMetric", parts: Sequence[Part], places: Sequence[Array], streams: Streams) -> Terms:
        decisions = bound.decisions(places, streams)
        values = [self.of_logits(bound, parts[some], bound.logits(own)) for some, own in decisions]
        value = torch.cat(values)[:, None]
        is_own = np.arange(bound.scorer.width) == np.array([[part.number] for part in parts])
        return torch.where(torch.as_tensor(is_own, device=value.device), value, torch.nan)

    def value(self, terms: Terms, target: Tensor) -> Tensor:
        return terms.nanmean(-1)


class _Divergence(_OfLogits):
    name = "kl"

    def of_logits(self, bound: "BoundMetric", parts: Sequence[Part], logits: Tensor) -> Tensor:
        log_p = (bound.of_target or bound).log_probabilities(
            [bound.unedited[part.encoded.prompt.id, part.number] for part in parts]
        )
        if log_p.shape != logits.shape:
            raise TrajectoryError(
                "The source model's vocabulary has another size, so it has no KL. Use another metric."
            )
        return kl_divergence(log_p, logits.to(log_p).log_softmax(-1))


class _Function(_OfLogits):
    def __init__(self, function: MetricFunction) -> None:
        check_arguments("metric", function, "logits", "prompts")
        self.function = function
        self.name = f"{getattr(function, '__name__', type(function).__name__)} <{fingerprint(function)}>"

    def of_logits(self, bound: "BoundMetric", parts: Sequence[Part], logits: Tensor) -> Tensor:
        values = self.function(logits, [bound.prompts[part.encoded.prompt.id] for part in parts])
        if not isinstance(values, Tensor) or values.shape != (len(parts),) or not values.isfinite().all():
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise TrajectoryError(
                f"The metric got logits of shape {tuple(logits.shape)}, and gave {found}. "
                "Return a tensor with one finite number for each prompt."
            )
        if logits.requires_grad and not values.requires_grad:
            raise TrajectoryError('The metric has no gradient. Compute it with torch, or pass method="exact".')
        return bound.scorer.lens.unembedding.widen(values)


@dataclass(frozen=True)
class BoundMetric:
    """A metric, with all that it needs to know of one model and some prompts.

    Attributes:
        last: The last block.
        prompts: As the user gave them, by id.
        unedited: For the KL, the last stream at the decision of each prompt's unedited passes, by id and pass.
        of_target: Where the model is a source's, the metric on the one whose streams those are.
    """

    metric: Metric
    scorer: Scorer
    last: int
    prompts: Mapping[str | None, Prompt]
    unedited: Mapping[tuple[str | None, int], Tensor]
    of_target: "BoundMetric | None" = None

    def logits(self, streams: Streams) -> Float[Tensor, "row vocabulary"]:
        """From the last block's outputs."""
        return self.scorer.lens.unembedding.logits(self.scorer.lens.features(streams, self.last)[:, 0])

    def log_probabilities(self, streams: Sequence[Tensor]) -> Float[Tensor, "row vocabulary"]:
        """Of the next token. A stream that is listed several times is unembedded once."""
        distinct = {id(stream): stream for stream in streams}
        logits = self.scorer.lens.unembedding.widen(self.logits(torch.stack(list(distinct.values()))))
        row_of = {key: row for row, key in enumerate(distinct)}
        return logits.log_softmax(-1)[[row_of[id(stream)] for stream in streams]]

    def decisions(self, places: Sequence[Array], streams: Streams) -> Iterator[tuple[slice, Streams]]:
        """The streams at some passes' decisions, as many at a time as can be unembedded."""
        step = self.scorer.budget.at_once(len(self.scorer.lens.unembedding.weight))
        for start in range(0, len(places), step):
            some = slice(start, start + step)
            yield some, streams[torch.as_tensor([own[0] for own in places[some]], device=streams.device)]

    def read(self, parts: Sequence[Part], places: Sequence[Array], streams: Streams) -> dict[str, Tensor]:
        """A `Reader` of each option's `score`, and of the `terms` from which the metric follows."""
        scores = self.scorer.score(parts, places, streams, self.last)["score"][:, 0]
        terms = self.metric.terms(self, parts, places, streams)
        return {"score": scores, "terms": scores if terms is None else terms}

    def read_token(self, parts: Sequence[Part], places: Sequence[Array], streams: Streams) -> dict[str, Tensor]:
        """A `Reader` of the `token` that is chosen where no option is: an open answer's competitor, or the top one."""
        if self.scorer.answers == "open":
            return {"token": self.scorer.score(parts, places, streams, self.last, True)["competitor_id"][:, 0]}
        if all(part.encoded.prompt.options for part in parts):
            return {}
        return {"token": torch.cat([self.logits(own).argmax(-1) for _, own in self.decisions(places, streams)])}

    def values(self, terms: Array, targets: Array) -> Array:
        """The metric of some rows, for the option that each follows."""
        return self.metric.value(torch.from_numpy(terms), torch.from_numpy(targets)).numpy()


@dataclass(frozen=True)
class Objective:
    """The sum over some changes of the metric, or of a loss.

    Attributes:
        parts: One for each variant. Their rows count the changes.
        targets: For each change, the option that its prompt follows.
        held: Each change's terms, where its passes may run in different batches. Each pass is then differentiated
            with those of the others held.
    """

    metric: BoundMetric
    parts: Sequence[Part]
    targets: Array
    held: Array | None
    loss: Loss | None = None

    def __call__(self, captured: Captured) -> Tensor:
        parts = [self.parts[member] for member in captured.members]
        numbers = [part.row for part in parts]
        terms = self.metric.read(parts, own_places(parts, captured), captured.stack(LAST))["terms"]
        if self.held is not None:
            terms = torch.where(terms.isnan(), torch.as_tensor(self.held[numbers]).to(terms), terms)
        values = self.metric.metric.value(terms, torch.as_tensor(self.targets[numbers], device=terms.device))
        return (self.loss(values, numbers) if self.loss else values).sum()

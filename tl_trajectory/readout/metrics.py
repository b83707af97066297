"""How the effect of a change is measured: one number for each pass, at the last layer.

A prompt's passes may run in different batches. So a metric first gives each pass's `columns`, which are merged by
prompt, and then the `value` of those. Both steps are differentiable.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..analysis.decisions.contest import Contest, answer_places
from ..edits.fingerprints import fingerprint
from ..errors import TrajectoryError, check_arguments, check_choice
from ..lenses.lens import Streams
from ..prompts.prompt import Prompt
from ..results.schema import Array
from .scorers import Part, Scorer, Scores

MetricName = Literal["margin", "probability", "log_probability", "probability_difference", "kl"]
MetricFunction = Callable[[Tensor, list[Prompt]], Tensor]
Columns = Float[Tensor, "row option"]
ROWS_AT_ONCE = 128  # whose logits over the whole vocabulary are held


class Metric:
    """The margin, and the base of the other metrics."""

    name = "margin"

    @staticmethod
    def of(choice: MetricName | MetricFunction, prompts: Sequence[Prompt]) -> "Metric":
        """The user's argument, once it is known to have a meaning for these prompts."""
        if callable(choice):
            return _Function(choice)
        check_choice("metric", choice, ("margin", *_Probability.NAMES, "kl"))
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

    def columns(
        self, gauge: "Gauge", parts: Sequence[Part], places: Sequence[Array], streams: Streams
    ) -> Columns | None:
        """What these passes add to their prompts' rows, with NaN elsewhere; None where the scores serve."""
        return None

    def value(self, columns: Columns, target: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        """The metric of each row, for the option that it follows."""
        own, others = _split(columns, target)
        return own - others.max(-1).values


def _split(columns: Columns, target: Tensor) -> tuple[Tensor, Tensor]:
    """The target's column, and the others with −∞ in its place and in that of absent options."""
    others = columns.nan_to_num(-torch.inf).scatter(1, target[:, None], -torch.inf)
    return columns.gather(1, target[:, None])[:, 0], others


class _Probability(Metric):
    """Its columns are the options' log-probabilities."""

    NAMES = ("probability", "log_probability", "probability_difference")

    def __init__(self, name: str) -> None:
        self.name = name

    def columns(
        self, gauge: "Gauge", parts: Sequence[Part], places: Sequence[Array], streams: Streams
    ) -> Columns | None:
        return gauge.scorer.log_probabilities(parts, places, streams, gauge.last)

    def value(self, columns: Columns, target: Tensor) -> Tensor:
        own, others = _split(columns, target)
        if self.name == "log_probability":
            return own
        return own.exp() - (others.exp().sum(-1) if self.name == "probability_difference" else 0)


class _OfLogits(Metric):
    """A function of the logits at the decision. Where those depend on the answer that is fed, it is their mean."""

    def of_logits(self, gauge: "Gauge", parts: Sequence[Part], logits: Float[Tensor, "part vocabulary"]) -> Tensor:
        raise NotImplementedError

    def columns(self, gauge: "Gauge", parts: Sequence[Part], places: Sequence[Array], streams: Streams) -> Columns:
        values = []
        for start in range(0, len(parts), ROWS_AT_ONCE):
            some = slice(start, start + ROWS_AT_ONCE)
            decisions = torch.as_tensor([own[0] for own in places[some]], device=streams.device)
            values.append(self.of_logits(gauge, parts[some], gauge.logits(streams[decisions])))
        value = torch.cat(values)[:, None]
        is_own = np.arange(gauge.scorer.width) == np.array([[part.number] for part in parts])
        return torch.where(torch.as_tensor(is_own, device=value.device), value, torch.nan)

    def value(self, columns: Columns, target: Tensor) -> Tensor:
        return columns.nanmean(-1)


class _Divergence(_OfLogits):
    name = "kl"

    def of_logits(self, gauge: "Gauge", parts: Sequence[Part], logits: Tensor) -> Tensor:
        log_p = gauge.log_probabilities([gauge.unedited[part.encoded.prompt.id, part.number] for part in parts])
        return (log_p.exp() * (log_p - logits.to(log_p).log_softmax(-1))).sum(-1)


class _Function(_OfLogits):
    def __init__(self, function: MetricFunction) -> None:
        check_arguments("metric", function, "logits", "prompts")
        self.function = function
        self.name = f"{getattr(function, '__name__', type(function).__name__)} <{fingerprint(function)}>"

    def of_logits(self, gauge: "Gauge", parts: Sequence[Part], logits: Tensor) -> Tensor:
        values = self.function(logits, [gauge.prompts[part.encoded.prompt.id] for part in parts])
        if not isinstance(values, Tensor) or values.shape != (len(parts),) or not values.isfinite().all():
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise TrajectoryError(
                f"The metric got logits of shape {tuple(logits.shape)}, and gave {found}. "
                "Return a tensor with one finite number for each prompt."
            )
        if logits.requires_grad and not values.requires_grad:
            raise TrajectoryError('The metric has no gradient. Compute it with torch, or pass method="exact".')
        return gauge.scorer.lens.unembedding.widen(values)


@dataclass(frozen=True)
class Gauge:
    """A metric, ready for some prompts. It stands where a scorer does, and puts its columns behind the scores.

    Attributes:
        last: The last block.
        prompts: As the user gave them, by id.
        unedited: For the KL, the last stream at the decision of each prompt's unedited passes, by id and pass.
    """

    metric: Metric
    scorer: Scorer
    last: int
    prompts: Mapping[str | None, Prompt]
    unedited: Mapping[tuple[str | None, int], Tensor]

    @property
    def width(self) -> int:
        """That of its rows."""
        return 2 * self.scorer.width

    def logits(self, streams: Streams) -> Float[Tensor, "row vocabulary"]:
        """From the last block's outputs."""
        return self.scorer.lens.unembedding.logits(self.scorer.lens.features(streams, self.last)[:, 0])

    def log_probabilities(self, streams: Sequence[Tensor]) -> Float[Tensor, "row vocabulary"]:
        """Of the next token. A stream that is listed several times is unembedded once."""
        distinct = {id(stream): stream for stream in streams}
        logits = self.scorer.lens.unembedding.widen(self.logits(torch.stack(list(distinct.values()))))
        return logits.log_softmax(-1)[[list(distinct).index(id(stream)) for stream in streams]]

    def score(self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int) -> Scores:
        """See `Scorer.score`."""
        scores = self.scorer.score(parts, places, streams, first)["score"]
        columns = self.metric.columns(self, parts, places, streams)
        return {"score": torch.cat([scores, scores if columns is None else columns[:, None]], -1)}

    def scores(self, rows: Array) -> Array:
        """The options' scores among merged rows."""
        return rows[..., : self.scorer.width]

    def targets(self, rows: Array, prompts: Sequence[Prompt]) -> Array:
        """The option that each prompt follows: its answer, or else its choice in these rows."""
        return Contest.in_own_order(self.scores(rows)[:, None], answer_places(prompts)).target

    def values(self, rows: Array, targets: Array) -> Array:
        """The metric of merged rows."""
        return self.metric.value(torch.from_numpy(rows[:, self.scorer.width :]), torch.from_numpy(targets)).numpy()

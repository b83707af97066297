"""What steering costs on ordinary text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import nll_loss

from ...edits.base import plan_of
from ...edits.directions import Steer
from ...errors import TrajectoryError
from ...lenses.lens import Streams
from ...models.text.answers import Continuation
from ...models.text.tokens import Encoded, Encoder
from ...prompts.prompt import Prompt
from ...readout.metrics import BoundMetric, Metric
from ...readout.scorers import Part
from ...readout.sheets import Reader
from ...readout.vocabulary import kl_divergence
from ...results.schema import Array, Variables, over
from ...work.phases import phase_frame
from ...work.settings import Settings
from ...work.tasks import Task
from ..measuring import Measured, Round, sweep_task
from ..session import Session, open_session

ROW_TOKENS = 64
MOST_ROWS = 16
STEERED = "all but the first token"  # as in text that the model writes
KEPT = ("bos", "tokenizer", "layout", "batch_size", "batch_tokens")  # the options that apply to ordinary text too


def open_prose(session: Session, texts: Sequence[Prompt], seed: int) -> Session:
    """A session of some rows of these texts, each of which is read at all of its tokens."""

    def tokenise(encoder: Encoder, _: object) -> list[Encoded]:
        rows = [row for row in encoder.rows_of(texts, ROW_TOKENS) if len(row.ids) > 2]
        if not rows:
            raise TrajectoryError("texts= has no text of more than two tokens, so no cost can be measured.")
        drawn = np.sort(np.random.default_rng(seed).permutation(len(rows))[:MOST_ROWS])
        return [_read_throughout(rows[number]) for number in drawn]

    settings = Settings(**{name: getattr(session.settings, name) for name in KEPT})
    return open_session(session.net, texts, settings, tokenise=tokenise)


def _read_throughout(row: Encoded) -> Encoded:
    text = Continuation(row.ids, tuple(range(1, len(row.ids) - 1)), tuple(row.ids[2:].tolist()))
    return replace(row, continuations=(text,), whole_spans={STEERED: range(1, len(row.ids))})


def cost_task(prose: Session, frame: xr.Dataset, steers: Sequence[Steer]) -> Task:
    """For each token of a row of text: the plain `loss`, and under each steer `loss_rise` and KL(plain ‖ steered)."""
    plans = [plan_of([replace(steer, position=STEERED)], prose.scope) for steer in steers]
    own_frame = phase_frame(frame, range(len(prose.encoded)))
    return sweep_task(prose, Metric(), own_frame, plans, _by_cell, _cost_reader, "texts for the cost")


def _by_cell(rows: Round, measured: Measured) -> Variables:
    loss = measured.own["loss"]
    rise = measured.changed["loss"] - loss[measured.rows]
    return over(("prompt",), loss=loss) | measured.by_prompt("cell", loss_rise=rise, kl=measured.changed["kl"])


def _cost_reader(metric: BoundMetric) -> Reader:
    """One of each pass's mean `loss`, and of its mean `kl` from the plain pass of its row."""
    plain_streams: dict[int, Streams] = {}  # a row's own pass always comes first

    @lru_cache(1)
    def plain_log_probabilities(key: int) -> Tensor:
        return metric.logits(plain_streams[key]).log_softmax(-1)

    def read(parts: Sequence[Part], places: Sequence[Array], streams: Streams) -> dict[str, Tensor]:
        losses = []
        divergences = []
        for part, own_places in zip(parts, places, strict=True):
            predicting = streams[own_places[1:]]
            key = id(part.encoded)
            plain_streams.setdefault(key, predicting)
            log_p = metric.logits(predicting).log_softmax(-1)
            following = torch.as_tensor(part.encoded.continuations[0].targets, device=log_p.device)
            losses.append(nll_loss(log_p, following))
            divergences.append(kl_divergence(plain_log_probabilities(key), log_p).mean())
        return {"loss": torch.stack(losses), "kl": torch.stack(divergences)}

    return read

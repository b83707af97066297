"""What steering costs on ordinary text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...edits.units import Unit
from ...engine.jobs import Effects, Job, Variant
from ...engine.recording import record, record_variants
from ...errors import TrajectoryError
from ...models.text.tokens import Encoded, Encoder
from ...prompts.prompt import Prompt
from ...results.schema import Array, Variables, over
from ...work.phases import phase_frame
from ...work.settings import Settings
from ...work.tasks import Outline, Task, Tick
from ..session import Session

ROW_TOKENS = 64
MOST_ROWS = 16


def cost_rows(session: Session, texts: Sequence[Prompt], seed: int) -> list[Encoded]:
    """The rows of tokens on which the cost is measured."""
    encoder = Encoder(session.net, Settings(bos=session.settings.bos, tokenizer=session.settings.tokenizer))
    rows = [row for row in encoder.rows_of(texts, ROW_TOKENS) if len(row.ids) > 2]
    if not rows:
        raise TrajectoryError("texts= has no text of more than two tokens, so no cost can be measured.")
    return [rows[number] for number in np.sort(np.random.default_rng(seed).permutation(len(rows))[:MOST_ROWS])]


def cost_task(
    session: Session, frame: xr.Dataset, texts: Sequence[Encoded], steers: Sequence[tuple[int, Tensor]]
) -> Task:
    """For each token of a row of text: the plain `loss`, and under each steer `loss_rise` and KL(plain ‖ steered).

    A steer is a layer and a vector. It acts at every position but the first, as it does on text that the model writes.
    """
    sites = session.scope.wiring.sites
    unembedding = session.scorer.lens.unembedding
    runner = replace(session.runner, to_the_end=False)

    def log_probabilities(stream: Tensor) -> Tensor:
        return unembedding.logits(unembedding.features(stream[0])).log_softmax(-1)

    def costs_of(text: Encoded) -> Array:
        job = Job(text.ids, range(1, len(text.ids) - 1), name=text.prompt.name)
        units = {layer: Unit((sites.at("output", layer),)) for layer, _ in steers}
        patches = [units[layer].patch(job.reads, vector[None, None], "add") for layer, vector in steers]
        variants = [Variant.of([job], 0, Effects((patch,))) for patch in patches]
        plain = log_probabilities(record(runner, [job], [sites.last_output])[0][0])
        following = torch.as_tensor(text.ids[2:, None], dtype=torch.long, device=plain.device)
        loss = -plain.gather(1, following).mean()
        values = []
        for (stream,) in record_variants(runner, [job], variants, [sites.last_output]):
            lost = plain - log_probabilities(stream)
            values.append(torch.stack([loss, lost.gather(1, following).mean(), (plain.exp() * lost).sum(-1).mean()]))
        return torch.stack(values, 1).cpu().double().numpy()

    def compute(rows: Array, tick: Tick) -> Variables:
        loss, rise, kl = np.stack([costs_of(texts[row]) for row in rows], 1)
        tick(len(rows))
        return over(("prompt",), loss=loss[:, 0]) | over(("prompt", "cell"), loss_rise=rise, kl=kl)

    numbers = np.arange(len(texts))
    cost = np.full(len(texts), ROW_TOKENS * len(steers))
    outline = Outline(phase_frame(frame, numbers), numbers, cost, 16 * len(steers), unit="texts for the cost")
    return Task(outline, compute)

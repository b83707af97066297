"""What steering costs on ordinary text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...edits.units import Unit
from ...engine.jobs import Effects, Job, Variant
from ...engine.recording import record, record_variants
from ...errors import TrajectoryError
from ...models.text.tokens import Encoded, Encoder
from ...prompts.prompt import Prompt
from ...results.schema import Array
from ...stats.independence import groups_of_prompts
from ...work.settings import Settings
from ...work.tasks import progress_bar
from ..session import Session
from ..tracing.corpus import rows_of

ROW_TOKENS = 64
MOST_ROWS = 16


def cost_rows(session: Session, texts: Sequence[Prompt], seed: int) -> tuple[list[Encoded], Array]:
    """The rows of tokens on which the cost is measured, and the group of each one's text."""
    encoder = Encoder(session.net, Settings(bos=session.settings.bos, tokenizer=session.settings.tokenizer))
    rows = [row for row in rows_of(encoder, texts, ROW_TOKENS) if len(row.ids) > 2]
    if not rows:
        raise TrajectoryError("texts= has no text of more than two tokens, so no cost can be measured.")
    rows = [rows[number] for number in np.sort(np.random.default_rng(seed).permutation(len(rows))[:MOST_ROWS])]
    return rows, groups_of_prompts([row.prompt for row in rows])


def costs(session: Session, rows: Sequence[Encoded], steers: Sequence[tuple[int, Tensor]]) -> Array:
    """Over (3, row, steer), for each token of a row: the plain loss, its rise, and KL(plain ‖ steered).

    A steer is a layer and a vector. It acts at every position but the first, as it does on text that the model writes.
    """
    sites = session.scene.wiring.sites
    unembedding = session.scorer.lens.unembedding
    runner = replace(session.runner, to_the_end=False)

    def log_probabilities(stream: Tensor) -> Tensor:
        return unembedding.logits(unembedding.features(stream[0])).log_softmax(-1)

    values = np.zeros((3, len(rows), len(steers)))
    with progress_bar(len(rows), "texts for the cost", session.settings.progress) as bar, torch.no_grad():
        for number, row in enumerate(rows):
            job = Job(row.ids, range(1, len(row.ids) - 1), name=row.prompt.name)
            patches = [
                Unit((sites.at("output", layer),)).patch(job.reads, vector[None, None], "add")
                for layer, vector in steers
            ]
            variants = [Variant.of([job], 0, Effects((patch,))) for patch in patches]
            plain = log_probabilities(record(runner, [job], [sites.last_output])[0][0])
            following = torch.as_tensor(row.ids[2:, None], dtype=torch.long, device=plain.device)
            values[0, number] = float(-plain.gather(1, following).mean())
            for place, (stream,) in enumerate(record_variants(runner, [job], variants, [sites.last_output])):
                lost = plain - log_probabilities(stream)
                values[1:, number, place] = (
                    float(lost.gather(1, following).mean()),
                    float((plain.exp() * lost).sum(-1).mean()),
                )
            bar.update()
    return values

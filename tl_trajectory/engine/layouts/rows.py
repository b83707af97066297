"""The layout with one row for each pass. It serves every model, and is the reference for the prefix tree."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import TrajectoryError
from ...models.loading.sizes import GB, memory_of
from ...models.network import Network
from ...models.wiring.capabilities import Wiring
from ...models.wiring.hooks import Tap
from ...models.wiring.masking import masking_inputs, masking_taps
from ...results.schema import Array
from ..budget import Budget
from ..jobs import Job, Variant
from ..reading import ReadPlaces
from ..writing import place_in_row
from .batches import Branch, Kept

SHARED_ENCODER = 1 / 6  # a row whose encoder pass is shared costs only the cross-attention's keys and values
PATTERN_COPIES = 3  # the scores, those under the mask, and the pattern


def require_room_for_rows(net: Network, wiring: Wiring, job: Job, reason: str) -> None:
    """Refuse a prompt whose attention pattern cannot fit, before the operating system ends the process."""
    n_heads = max((site.shape[0] for site in wiring.sites.of("pattern")), default=0)
    size = PATTERN_COPIES * n_heads * len(job.ids) ** 2 * net.dtype.itemsize
    memory = memory_of(net.device)
    if memory and size > memory:
        raise TrajectoryError(
            f"{job.name} has {len(job.ids):,} tokens, whose attention patterns take about {size / GB:,.0f} GB in each "
            f"block, and {net.device} has {memory / GB:,.0f} GB. Whole patterns are needed here ({reason}). "
            f"Use at most about {int(len(job.ids) * (memory / size / 2) ** 0.5):,} tokens."
        )


def _identity(job: Job) -> Hashable:
    return id(job.ids), id(job.effects), job.steps


def _padded(rows: Sequence[Array]) -> Array:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), "edge") for row in rows])


class RowBatch:
    """Rows padded on the right, so that no real token changes its position.

    Attributes:
        passes: For each row, a job that it runs.
        row_of: For each member, its row.
    """

    def __init__(self, layout: "RowLayout", members: list[int], jobs: list[Job], row_of: Sequence[int]) -> None:
        self.layout = layout
        self.members = members
        self.jobs = jobs
        self.row_of = dict(zip(members, row_of, strict=True))
        self.passes = list(dict(zip(row_of, jobs, strict=True)).values())
        self.tokens = _padded([job.ids for job in self.passes])
        self.real = np.arange(self.tokens.shape[1]) < np.array([[len(job.ids)] for job in self.passes])
        self.ids = self._on_device(self.tokens)
        self.starts = np.zeros(len(self.passes), int)
        self.origins = np.arange(len(self.passes))
        self.size: float = self.tokens.size
        self.kept = Kept()
        rows = [np.full(len(job.reads), row) for job, row in zip(jobs, row_of, strict=True)]
        self.cells = ReadPlaces(rows, [np.asarray(job.reads) for job in jobs])
        self.placements = []
        for row, job in enumerate(self.passes):
            self.placements += place_in_row(job.effects, row, layout.net.n_positions(len(job.ids), job.steps))

    def _on_device(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.layout.net.device)

    def _hidden(self, layer: int | None) -> Array:
        """The tokens that are hidden in one block, or (None) in all."""
        hidden = np.zeros(self.tokens.shape, bool)
        for row, job in zip(hidden, self.passes, strict=True):
            for mask in job.effects.masks:
                if mask.layers is None or layer in mask.layers:
                    row[list(mask.positions)] = True
        return hidden

    def prepare(self, layers: Sequence[int]) -> tuple[list[Tap], dict[str, Any]]:
        net = self.layout.net
        real = self._on_device(self.real)
        taps, inputs = self._masking(layers, real)
        if not self.real.all():
            inputs.setdefault("attention_mask", real)
        if net.single_step:
            start = net.config.decoder_start_token_id
            steps = _padded([np.array([start, *job.steps]) for job in self.passes])
            inputs["decoder_input_ids"] = self._on_device(steps)
        if self.layout.shares_encoder:
            if self.kept.encoder_output is None:
                self.kept.encoder_output = self._encode(inputs.get("attention_mask", real))
            inputs["encoder_outputs"] = (self.kept.encoder_output,)
        return taps, inputs

    def _masking(self, layers: Sequence[int], real: Tensor) -> tuple[list[Tap], dict[str, Any]]:
        wiring = self.layout.wiring
        masks = [mask for job in self.passes for mask in job.effects.masks]
        inputs: dict[str, Any] = {}
        if wiring.masking != "scores" and any(mask.layers is None for mask in masks):
            inputs = masking_inputs(wiring.masking, self._on_device(self._hidden(None)).bool(), real)
        by_scores = [mask for mask in masks if mask.layers is not None or wiring.masking == "scores"]
        taps = []
        for layer in layers:
            if any(mask.layers is None or layer in mask.layers for mask in by_scores):
                hidden = self._on_device(self._hidden(layer)).bool()
                taps += masking_taps([wiring.sites.at("scores", layer)], hidden)
        return taps, inputs

    def _encode(self, mask: Tensor) -> Tensor:
        """Run the encoder once for each distinct row."""
        visible = np.concatenate([self.tokens, self.real & ~self._hidden(None)], 1)
        _, first, inverse = np.unique(visible, axis=0, return_index=True, return_inverse=True)
        distinct = self._on_device(first)
        return self.layout.net.encode(self.ids[distinct], mask[distinct])[self._on_device(inverse.ravel())]

    def keep_output(self, layer: int, stream: Tensor, hook: object) -> None:
        self.kept.outputs[layer] = stream.clone()

    def branches(self, variants: Mapping[int, Variant], start: int, last: int) -> list[Branch]:
        by_row: dict[int, dict[int, Variant]] = defaultdict(dict)
        for index, variant in variants.items():
            by_row[self.row_of[variant.base]][index] = variant
        size = self.tokens.shape[1] * (SHARED_ENCODER if self.layout.shares_encoder else 1)
        return [Branch(together, start, np.array([row]), size) for row, together in by_row.items()]

    def branch_batch(self, branches: Sequence[Branch]) -> "RowBatch":
        variants = {index: own for branch in branches for index, own in branch.variants.items()}
        row_of = [row for row, branch in enumerate(branches) for _ in branch.variants]
        batch = RowBatch(self.layout, list(variants), [own.job for own in variants.values()], row_of)
        batch.starts = np.array([branch.start for branch in branches])
        batch.origins = np.concatenate([branch.origins for branch in branches])
        batch.size = sum(branch.size for branch in branches)
        if self.kept.encoder_output is not None and not any(own.added.masks for own in variants.values()):
            batch.kept.encoder_output = self.kept.encoder_output[self._on_device(batch.origins), : batch.ids.shape[1]]
        return batch


class RowLayout:
    """Cuts jobs, sorted by length, into batches."""

    def __init__(
        self, net: Network, wiring: Wiring, jobs: dict[int, Job], *, may_pad: bool, shares_encoder: bool
    ) -> None:
        self.net = net
        self.wiring = wiring
        self.jobs = jobs
        self.may_pad = may_pad
        self.shares_encoder = shares_encoder
        self.order = sorted(jobs, key=lambda index: (len(jobs[index].ids), jobs[index].ids.tobytes()))
        require_room_for_rows(net, wiring, jobs[self.order[-1]], "an edit or a read takes whole rows")

    def trunk(self, start: int, budget: Budget, most: int) -> RowBatch:
        first = previous = self.jobs[self.order[start]]
        widest = len(first.ids) * 1.2 + 2 if self.may_pad else len(first.ids)
        rows = {_identity(first): 0}
        cost = 1.0  # in rows
        n_reads = len(first.reads)
        end = start + 1
        while end < len(self.order):
            job = self.jobs[self.order[end]]
            n_reads += len(job.reads)
            if n_reads > budget.reads:
                break
            if _identity(job) not in rows:
                is_shared = self.shares_encoder and np.array_equal(job.ids, previous.ids)
                more = SHARED_ENCODER if is_shared else 1
                needs_padding = len(job.steps) != len(first.steps) and not self.may_pad
                is_full = len(rows) == most or len(job.ids) * (cost + more) > budget.tokens
                if is_full or len(job.ids) > widest or needs_padding:
                    break
                rows[_identity(job)] = len(rows)
                cost += more
            previous = job
            end += 1
        members = self.order[start:end]
        jobs = [self.jobs[index] for index in members]
        batch = RowBatch(self, members, jobs, [rows[_identity(job)] for job in jobs])
        batch.size = cost * batch.tokens.shape[1]
        return batch

    def finish(self, trunk: RowBatch) -> None:
        """Nothing passes from one batch of rows to the next."""

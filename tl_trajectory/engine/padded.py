"""The padded layout: one row for each pass. It serves every model, and is the reference for the packed one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..edits.patches import OnDevice
from ..edits.plan import Job, Plan, place
from ..models.hooks import Tap
from ..models.wiring import hide


class PaddedBatch:
    """Rows padded on the right, so that no real token changes its position.

    Attributes:
        reads: The row and column of each job's decision position.
        placed: Where the jobs' patches lie.
    """

    def __init__(self, plan: Plan, jobs: Sequence[Job], share_encoder: bool) -> None:
        self.plan, self.jobs, self.share_encoder = plan, jobs, share_encoder
        lengths = np.array([len(job.encoded.ids) for job in jobs])
        width = lengths.max()
        ids = np.stack([np.pad(job.encoded.ids, (0, width - n), "edge") for job, n in zip(jobs, lengths, strict=True)])
        self.hidden = np.zeros(ids.shape, bool)
        for row, job in zip(self.hidden, jobs, strict=True):
            row[list(job.hidden)] = True
        self.real = np.arange(width) < lengths[:, None]
        self.rows, self.ids = ids, torch.as_tensor(ids, dtype=torch.long, device=plan.net.device)
        positions = np.array([job.encoded.position for job in jobs])
        self.reads = OnDevice(np.arange(len(jobs)), positions)
        self.reads_last = bool((positions == width - 1).all())
        self.placed = [item for row, job in enumerate(jobs) for item in place(job.patches, row)]
        self.encoder_output: Tensor | None = None

    def inputs(self, variant: int, layers: Sequence[int]) -> tuple[list[Tap], dict[str, Any]]:
        """The hooks and model inputs of one pass."""
        net, taps, inputs = self.plan.net, list[Tap](), dict[str, Any]()
        mask = torch.as_tensor(self.real, dtype=torch.long, device=net.device)
        if self.hidden.any():
            taps, inputs = hide(net, self.plan.wiring.masking, torch.as_tensor(self.hidden, device=net.device), mask)
        elif not self.real.all():
            inputs["attention_mask"] = mask
        if self.share_encoder:
            if self.encoder_output is None:
                self.encoder_output = self._encode(inputs.get("attention_mask", mask))
            inputs["encoder_outputs"] = (self.encoder_output,)
        return taps, inputs

    def _encode(self, mask: Tensor) -> Tensor:
        """Run the encoder once for each distinct row."""
        visible = np.concatenate([self.rows, self.real & ~self.hidden], 1)
        _, first, inverse = np.unique(visible, axis=0, return_index=True, return_inverse=True)
        return self.plan.net.encode(self.ids[first], mask[first])[inverse.ravel()]

    def last_taps(self, layer: int) -> list[Tap]:
        """Hooks that spare the last block work; this layout has none."""
        return []


class PaddedLayout:
    """Cuts jobs, sorted by length, into batches."""

    def __init__(self, plan: Plan, jobs: Sequence[Job], *, may_pad: bool, share_encoder: bool) -> None:
        self.plan, self.jobs, self.may_pad, self.share_encoder = plan, jobs, may_pad, share_encoder
        self.keys = [(len(job.encoded.ids), job.encoded.ids.tobytes(), job.hidden) for job in jobs]
        self.order = sorted(range(len(jobs)), key=self.keys.__getitem__)

    def batch(self, start: int, tokens: int, most: int) -> tuple[PaddedBatch, int, int]:
        """The batch that begins at `start` in `order`, where it ends, and its tokens."""
        end, rows = start + 1, 1.0
        shortest = width = self.keys[self.order[start]][0]
        while end < len(self.order) and end - start < most:
            key = self.keys[self.order[end]]
            # A row whose encoder pass is shared costs only the cross-attention's keys and values.
            more = 1 / 6 if self.share_encoder and key == self.keys[self.order[end - 1]] else 1
            if key[0] * (rows + more) > tokens or key[0] > (shortest * 1.2 + 2 if self.may_pad else shortest):
                break
            end, rows, width = end + 1, rows + more, key[0]
        jobs = [self.jobs[i] for i in self.order[start:end]]
        return PaddedBatch(self.plan, jobs, self.share_encoder), end, int(rows * width)

    def finish(self, batch: Any) -> None:
        """Nothing passes from one padded batch to the next."""

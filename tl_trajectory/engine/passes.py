"""The one batch loop: runs jobs in some layout, and hands over what it read at their decision positions."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..edits.plan import Job, Plan
from ..errors import TrajectoryError
from ..models.attention import packing_limit, rotary_limit
from ..models.hooks import Tap, evaluating, replaced_forwards, stop, storing
from ..models.loading import is_out_of_memory
from .packed import PackedBatch, PackedLayout
from .padded import PaddedBatch, PaddedLayout

# Activations at the decision position by name, each over (job, layer, ...).
Captured = dict[str, Tensor]
# Variables that are still on the device, each as (dimensions, values).
Tensors = dict[str, tuple[tuple[str, ...], Tensor]]
Batch = PaddedBatch | PackedBatch


@dataclass(frozen=True)
class Read:
    """A hook point to read in some blocks; with `first`, before any edit there."""

    suffix: str
    layers: Sequence[int]
    first: bool = False


@dataclass(frozen=True)
class Request:
    """What to run and to read.

    Attributes:
        reads: By name. ``"output"`` is required, and the pass ends with its last layer.
        variants: Further passes of every job, each with these blocks skipped as well.
        observer: Makes more hooks for a batch; they put their tensors in the store, by name and layer.
    """

    reads: Mapping[str, Read]
    variants: Sequence[Collection[int]] = ()
    observer: Callable[[Any, dict[tuple[str, int], Tensor]], list[Tap]] | None = None

    @property
    def last(self) -> int:
        """The last block that runs."""
        return self.reads["output"].layers[-1]


@dataclass
class Runner:
    """Runs jobs.

    Attributes:
        layout: ``"packed"``, ``"bucketed"`` (padded, with shortcuts) or ``"plain"`` (none).
        tokens: The most tokens in a batch; halved for good when memory runs out.
        most: The most jobs in a batch.
        thin: Whether a packed last block works only on the tokens that are read.
        hollow: Whether the model's own attention, whose result packing replaces, runs on empty tensors.
        to_the_end: Whether the model's own head runs too, for the sake of hooks that the user has on it.
    """

    plan: Plan
    layout: str = "plain"
    tokens: int = 1024
    most: int = 1024
    may_pad: bool = True
    thin: bool = False
    hollow: bool = False
    to_the_end: bool = False
    reason: str = ""

    def run(self, jobs: Sequence[Job], request: Request) -> Iterator[tuple[list[int], list[Captured]]]:
        """For each batch, its jobs' indices and what was read: first without any variant, then under each."""
        plan, start = self.plan, 0
        layout: PackedLayout | PaddedLayout
        # Sources and rewritten prompts can be longer than those for which the layout was chosen.
        longest = max(len(job.encoded.ids) for job in jobs)
        if self.layout == "packed" and longest <= packing_limit(plan.net):
            layout = PackedLayout(plan, jobs, thin=self.thin, hollow=self.hollow)
        else:
            share_encoder = self.layout != "plain" and plan.net.single_step
            may_pad = self.may_pad and longest <= rotary_limit(plan.net)
            layout = PaddedLayout(plan, jobs, may_pad=may_pad, share_encoder=share_encoder)
        while start < len(jobs):
            batch, end, size = layout.batch(start, self.tokens, self.most)
            try:
                captured = self._passes(batch, request)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if end - start == 1:
                    raise TrajectoryError(
                        f"Memory ran out on {batch.jobs[0].encoded.prompt.name} alone. Use a smaller dtype, "
                        "device_map=, or max_tokens=."
                    ) from error
                self.tokens = max(1, size // 2)
                continue
            self._require_finite(batch, request, captured)
            layout.finish(batch)
            yield layout.order[start:end], captured
            start = end

    def _passes(self, batch: Batch, request: Request) -> list[Captured]:
        net, skipped = self.plan.net, self.plan.skipped
        # A variant starts from the unskipped pass's stream at its first skipped block.
        starts = [0 if self.layout == "plain" else min(variant) for variant in request.variants]
        streams: dict[int, Tensor] = {}
        keep = [Tap(net.hook(s, "hook_resid_pre"), storing(streams, s), True) for s in set(starts) - {0}]
        with evaluating(net.modules):
            captured = [self._pass(batch, request, 0, skipped, keep)]
            for index, (start, variant) in enumerate(zip(starts, request.variants, strict=True), 1):
                resume = [Tap(net.hook(start, "hook_resid_pre"), _giving(streams[start]), True)] if start else []
                captured.append(self._pass(batch, request, index, skipped.union(variant), resume, start))
        for check in self.plan.checks:
            check()
        return captured

    def _pass(
        self, batch: Batch, request: Request, variant: int, skipped: set[int], extra: list[Tap], start: int = 0
    ) -> Captured:
        net, last = self.plan.net, request.last
        idle = set() if self.layout == "plain" else skipped.union(range(start))
        if self.plan.wiring.returns_tuple:  # block 0 makes what else the blocks hand on, such as T5's position bias
            idle.discard(0)
        store: dict[tuple[str, int], Tensor] = {}
        reads = [
            Tap(net.hook(layer, read.suffix), _reading(store, (name, layer), batch), read.first)
            for name, read in request.reads.items()
            for layer in read.layers
        ]
        own, inputs = batch.inputs(variant, [layer for layer in range(last + 1) if layer not in idle])
        # Of hooks that ask to be first, the one added last wins. So `first` reads precede the edits,
        # but follow the hooks that stand in for the model's own work.
        taps = [
            *(tap for tap in reads if tap.first),
            *self.plan.taps(batch.placed, skipped),
            *own,
            *extra,
            *(tap for tap in reads if not tap.first),
            *(request.observer(batch, store) if request.observer else ()),
            *batch.last_taps(last),
            *(() if self.to_the_end else [Tap(net.hook(last, "hook_resid_post"), stop)]),
        ]
        with replaced_forwards(self._bypasses(idle, start)):
            logits = net.forward(batch.ids, taps, last_only=batch.reads_last, **inputs)
        captured = {name: self._stacked(store, name, read.layers, skipped) for name, read in request.reads.items()}
        for name in {name for name, _ in store} - captured.keys():
            captured[name] = self._stacked(store, name, range(last + 1), skipped)
        if logits is not None and net.prefix != "encoder_":
            rows, columns = batch.reads.like(logits)
            captured["logits"] = logits[:, -1] if batch.reads_last else logits[rows, columns]
        return captured

    def _stacked(
        self, store: dict[tuple[str, int], Tensor], name: str, layers: Sequence[int], skipped: set[int]
    ) -> Tensor:
        """One site over (job, layer, ...). Inside a skipped block nothing is written and the stream stays."""
        net = self.plan.net
        if name not in ("input", "output", "embedding"):
            for layer in skipped.intersection(layers):
                if name.startswith("after_"):
                    store[name, layer] = store["input", layer]
                else:
                    like = next(
                        (value for (site, _), value in store.items() if site == name), store["output", layers[-1]]
                    )
                    store[name, layer] = torch.zeros_like(like)
        return torch.stack([store[name, layer].to(net.device) for layer in layers], 1)

    def _bypasses(self, idle: set[int], start: int) -> dict[Any, Callable[..., Any]]:
        """Stand-ins for blocks that need not run. From `start` on they still fire the stream's hooks."""
        net, handed_on = self.plan.net, list[Any]()
        if not idle:
            return {}

        def bypass(layer: int) -> Callable[..., Any]:
            def forward(*args: Any, **kwargs: Any) -> Any:
                stream = args[0] if args else kwargs["hidden_states"]
                for suffix in ("hook_resid_pre", "hook_resid_post") if layer >= start else ():
                    stream = net.points[net.hook(layer, suffix)](stream)
                return (stream, *handed_on) if self.plan.wiring.returns_tuple else stream

            return forward

        forwards = {net.blocks[layer]: bypass(layer) for layer in idle}
        if self.plan.wiring.returns_tuple:
            real = net.blocks[0].forward

            def first(*args: Any, **kwargs: Any) -> Any:
                output = real(*args, **kwargs)
                handed_on[:] = output[1:]
                return output

            forwards[net.blocks[0]] = first
        return forwards

    def _require_finite(self, batch: Batch, request: Request, captured: list[Captured]) -> None:
        finite = torch.stack([part["output"].isfinite().all(-1) for part in captured]).all(0)
        if finite.all():
            return
        job = batch.jobs[int((~finite.all(1)).nonzero()[0])]
        if len(batch.jobs) > 1:  # one prompt's NaN can reach its neighbours, so find the one that fails alone
            list(Runner(self.plan, most=1).run(batch.jobs, request))
        layer = request.reads["output"].layers[int((~finite.all(0)).nonzero()[0])]
        raise TrajectoryError(
            f"{job.encoded.prompt.name} has NaN or infinite activations at layer {layer}. "
            "Check any hooks and edits; if the model is in float16, use bfloat16 or float32."
        )


def _reading(store: dict[tuple[str, int], Tensor], key: tuple[str, int], batch: Batch) -> Callable[..., None]:
    def read(activation: Tensor, hook: Any) -> None:
        rows, columns = batch.reads.like(activation)
        store[key] = activation[rows, columns]

    return read


def _giving(stream: Tensor) -> Callable[..., Tensor]:
    return lambda activation, hook: stream

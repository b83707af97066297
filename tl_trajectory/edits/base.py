"""The base of all edits, and the set of edits that acts on one pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError, is_integer, listing
from ..models.attention import masking_taps
from ..models.hooks import Tap, evaluating, stop, storing
from ..models.loading import plain_tokenizer
from ..models.network import Network
from ..models.tokens import Encoded, Encoder, Tokenization
from ..models.wiring import Wiring, wiring_of
from ..prompts.prompt import Prompt, Prompts, as_prompts
from .patches import Patch, Placed, patch_taps, skip_taps

Position = int | str


@dataclass(frozen=True, slots=True)
class Job:
    """One pass of one prompt: its tokens, its patches, and the positions hidden from attention."""

    encoded: Encoded
    patches: tuple[Patch, ...] = ()
    hidden: tuple[int, ...] = ()


@dataclass
class Plan:
    """Edits, resolved against one model. Each edit adds its part in `Edit.join`.

    Attributes:
        ids: The ids of the prompts that will be edited, in order.
        skipped: The blocks that pass their input on.
        whole_rows: Hooks that see whole rows, each with its edit's slot.
        inside: For each edit that acts inside blocks, those blocks.
        edits_stream: Whether anything but attention and MLPs may write to the stream.
        needs_plain: Why the fast layouts cannot serve, if they cannot.
        checks: Run after each batch.
    """

    net: Network
    wiring: Wiring
    encoder: Encoder
    ids: Sequence[str] = ()
    skipped: set[int] = field(default_factory=set)
    rewriters: list[Callable[[Prompt], Prompt]] = field(default_factory=list)
    patchers: list[Callable[[Sequence[Encoded]], list[Patch]]] = field(default_factory=list)
    validators: list[Callable[[Encoded], object]] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    whole_rows: list[tuple[int, Tap]] = field(default_factory=list)
    inside: list[tuple["Edit", Iterable[int]]] = field(default_factory=list)
    edits_stream: bool = False
    needs_plain: str = ""
    checks: list[Callable[[], None]] = field(default_factory=list)

    def add(self, edits: Iterable["Edit"]) -> None:
        """Resolve edits, and refuse any that another would keep from acting."""
        for slot, edit in enumerate(edits):
            edit.join(self, slot)
        for edit, layers in self.inside:
            if idle := sorted(self.skipped.intersection(layers)):
                raise TrajectoryError(f"{edit!r} would never fire in block {listing(idle)}, which is skipped.")

    def rewrite(self, prompt: Prompt) -> Prompt:
        """The prompt after the edits that change its text."""
        for rewriter in self.rewriters:
            prompt = rewriter(prompt)
        return prompt

    def validate(self, encoded: Encoded) -> None:
        """Raise now what `jobs` would raise later."""
        self.hidden(encoded, self.masked)
        for validator in self.validators:
            validator(encoded)

    def jobs(self, encoded: Sequence[Encoded]) -> list[Job]:
        """The passes of these prompts; this runs the model on any sources."""
        patches = [patcher(encoded) for patcher in self.patchers]
        return [Job(e, tuple(part[i] for part in patches), self.hidden(e, self.masked)) for i, e in enumerate(encoded)]

    def hidden(self, encoded: Encoded, names: Iterable[str]) -> tuple[int, ...]:
        """The positions that masking these spans hides."""
        return tuple(sorted({position for name in names for position in self.removable(encoded, name)}))

    def removable(self, encoded: Encoded, name: str) -> range:
        """The tokens of a span that may be deleted or masked."""
        tokens = encoded.span(name)
        if not self.net.single_step and encoded.position in tokens:
            raise TrajectoryError(f"{encoded.prompt.name}: span {name!r} holds the decision position, so it must stay.")
        return self._reachable(encoded, tokens, name)

    def positions(self, encoded: Encoded, position: Position) -> range:
        """The positions of the traced stack that ``"decision"``, ``"all"``, a span or an index means."""
        if position == "decision" or (position == "all" and self.net.single_step):
            return range(encoded.position, encoded.position + 1)
        if self.net.single_step:
            raise TrajectoryError(
                f'The decoder runs one step, so it has no position {position!r}. Edit it at "decision", '
                'or pass stack="encoder".'
            )
        n = len(encoded.ids)
        if isinstance(position, str):
            return range(n) if position == "all" else self._reachable(encoded, encoded.span(position), position)
        if not (is_integer(position) and -n <= position < n):
            raise TrajectoryError(f"position={position!r} is out of range: {encoded.prompt.name} has {n} tokens.")
        return self._reachable(encoded, range(position % n, position % n + 1), position)

    def _reachable(self, encoded: Encoded, tokens: range, position: Position) -> range:
        if self.net.causal and tokens.start > encoded.position:
            raise TrajectoryError(
                f"{encoded.prompt.name}: {position!r} lies after the decision position, so an edit there does nothing."
            )
        return tokens

    def record(self, encoded: Sequence[Encoded], suffix: str, layers: Sequence[int], position: Position) -> list[Tensor]:
        """Each prompt's unedited activations at one site, over (layer, position, ...), on the CPU."""
        net, found = self.net, []
        for item in encoded:
            store: dict[int, Tensor] = {}
            taps = [Tap(net.hook(layer, suffix), storing(store, layer)) for layer in layers]
            ids = torch.as_tensor(item.ids, dtype=torch.long, device=net.device)[None]
            net.forward(ids, [*taps, Tap(taps[-1].name, stop)])
            where = self.positions(item, position)
            found.append(torch.stack([store[layer][0, where.start : where.stop].cpu() for layer in layers]))
        return found

    def taps(self, placed: Sequence[Placed], skipped: Iterable[int]) -> list[Tap]:
        """The hooks of one batch, in the order of the edits; skipping comes last so that it sees edited inputs."""
        slots = {item[0].slot for item in placed}
        patches = [(slot, tap) for slot in slots for tap in patch_taps([p for p in placed if p[0].slot == slot])]
        ordered = sorted([*patches, *self.whole_rows], key=lambda pair: pair[0])
        return [*(tap for _, tap in ordered), *skip_taps(self.net, self.wiring, skipped)]


def place(patches: Iterable[Patch], row: int, offset: int = 0) -> list[Placed]:
    """Where a prompt's patches lie when it has a row of its own that starts at column `offset`."""
    return [
        (patch, np.arange(len(patch.positions)), np.full(len(patch.positions), row), np.array(patch.positions) + offset)
        for patch in patches
    ]


class Edit:
    """An intervention. It is a printable value, which `trace` applies and records."""

    def join(self, plan: Plan, slot: int) -> None:
        """Check this edit against the plan's model, and add its part."""
        raise NotImplementedError

    def hooks(
        self,
        model: Any,
        prompts: Prompts | None = None,
        *,
        tokens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        stack: str | None = None,
        **tokenization: Any,
    ) -> list[tuple[str, Callable[..., Any]]]:
        """This edit as ``(hook name, function)`` pairs for ``model.run_with_hooks``.

        Args:
            model: The model that will run.
            prompts: The prompts of the batch, which tell where spans and decision positions lie.
                Without them the decision position is the last column of every row.
            tokens: The batch, if it is not ``tlt.tokenize(model, prompts).ids``.
            attention_mask: Its mask, if it has one.
            stack: See `trace`.
            **tokenization: See `trace`; these also apply to an edit's source or reference.

        Example:
            >>> hooks = tlt.Ablate("mlp", [1]).hooks(model, prompts[0])
            >>> logits = model.run_with_hooks(tlt.tokenize(model, prompts[0]).ids, fwd_hooks=hooks)
        """
        net = Network(model, stack)
        encoder = Encoder(net, plain_tokenizer(model), Tokenization(**tokenization))
        given = None if prompts is None else as_prompts(prompts)
        plan = Plan(net, wiring_of(net), encoder, [str(prompt.id) for prompt in given or ()])
        plan.add([self])
        if plan.rewriters:
            raise TrajectoryError(f"{self!r} changes the text, so it has no hooks. Use MaskSpan, or pass it to trace.")
        if plan.masked and plan.wiring.masking != "scores":
            raise TrajectoryError(
                f"{net.name} discards edits to its attention scores, so {self!r} has no hooks. "
                "Pass it to trace, or zero the span in your attention_mask."
            )
        with evaluating(net.modules):
            if not (plan.patchers or plan.masked):
                taps = plan.taps([], plan.skipped)
            elif given is None:
                taps = _taps_for_any_batch(self, plan)
            else:
                taps = _taps_for_batch(plan, given, tokens, attention_mask)
        return [(tap.name, tap.function) for tap in taps]


def _taps_for_batch(plan: Plan, prompts: list[Prompt], tokens: Tensor | None, mask: Tensor | None) -> list[Tap]:
    rows = [(plan.encoder.encode(p), 0) for p in prompts] if tokens is None else plan.encoder.align(prompts, tokens, mask)
    jobs = plan.jobs([encoded for encoded, _ in rows])
    width = max(len(job.encoded.ids) for job in jobs) if tokens is None else tokens.shape[-1]
    hidden, placed = torch.zeros(len(jobs), width, dtype=torch.bool), []
    for row, (job, (_, offset)) in enumerate(zip(jobs, rows, strict=True)):
        hidden[row, [position + offset for position in job.hidden]] = True
        placed += place(job.patches, row, 0 if plan.net.single_step else offset)

    def check_shape(stream: Tensor, hook: Any) -> None:
        if len(stream) != len(jobs) or (stream.shape[1] != width and not plan.net.single_step):
            raise TrajectoryError(
                f"These hooks were made for a batch of shape {(len(jobs), width)}, but run on {tuple(stream.shape[:2])}. "
                "Pass the batch to hooks() as tokens=."
            )

    guard = Tap(plan.net.hook(0, plan.wiring.sites["input"]), check_shape)
    return [guard, *plan.taps(placed, ()), *(masking_taps(plan.net, hidden) if plan.masked else ())]


def _taps_for_any_batch(edit: Edit, plan: Plan) -> list[Tap]:
    """Without prompts, only an edit that is the same for every row and needs no span can be placed."""
    position = getattr(edit, "position", None)
    known = position == "all" or (position == "decision" and plan.net.stack == "decoder")
    if not known or (position == "all" and hasattr(edit, "source")) or plan.encoder.settings.position is not None:
        raise TrajectoryError(f"{edit!r} depends on where things lie in the prompts. Pass them: hooks(model, prompts).")
    (patch,) = plan.jobs([Encoded(Prompt("any"), np.zeros(1, np.int32), 0, {})])[0].patches

    def tap(index: int) -> Tap:
        def apply(activation: Tensor, hook: Any) -> Tensor | None:
            n_rows, width = activation.shape[:2]
            where = range(width) if position == "all" else range(0, 1) if plan.net.single_step else range(width - 1, width)
            placed = [item for row in range(n_rows) for item in place([replace(patch, positions=where)], row)]
            return patch_taps(placed)[index].function(activation, hook)

        return Tap(patch.names[index], apply)

    return [tap(index) for index in range(len(patch.names))]


def as_edits(edits: "Edit | Iterable[Edit]") -> tuple[Edit, ...]:
    """One edit or several, as a tuple."""
    given = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    if wrong := [edit for edit in given if not isinstance(edit, Edit)]:
        raise TrajectoryError(f"{wrong[0]!r} is no edit. Wrap a hook function of your own as tlt.Hook(name, function).")
    return given

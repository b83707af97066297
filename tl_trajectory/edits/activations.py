"""Edits that write activations: ablation and substitution."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

from torch import Tensor

from ..errors import TrajectoryError, check_choice, listing
from ..models.attention import attention_module
from ..models.tokens import Encoded
from ..prompts.prompt import Prompt, Prompts, as_prompts, digest, prompt_hash
from ..results.schema import Layers, as_integers, resolve_layers
from .base import Edit
from .patches import Patch
from .plan import Plan, Position

ATTENTION = ("attention", "cross_attention")


@dataclass(frozen=True, repr=False)
class _Overwrite(Edit):
    """Writes over a component's output in some blocks."""

    component: str
    layers: Layers
    _: KW_ONLY
    heads: Layers | None = None
    position: Position = "decision"

    def __post_init__(self) -> None:
        check_choice("component", self.component, (*ATTENTION, "mlp", "residual"))
        object.__setattr__(self, "layers", as_integers("layers", self.layers))
        if self.heads is not None:
            if self.component not in ATTENTION:
                raise TrajectoryError(f"Only attention has heads, but the component is {self.component!r}.")
            object.__setattr__(self, "heads", as_integers("heads", self.heads))
        if not self.layers or self.heads == ():
            raise TrajectoryError(f"{type(self).__name__} has no layers or no heads, so it would never fire.")

    def _repr(self, extra: str) -> str:
        heads = "" if self.heads is None else f", heads={self.heads}"
        return f"{type(self).__name__}({self.component!r}, {self.layers}{heads}, position={self.position!r}{extra})"

    def site(self, plan: Plan) -> "Site":
        """Where this edit writes in the plan's model."""
        net, wiring, heads = plan.net, plan.wiring, None
        layers = resolve_layers(self.layers, net.n_layers)
        if self.component == "residual":
            wiring.require("stream edits", net)
            plan.edits_stream = True
            return Site(plan, wiring.sites["output"], layers, None, self.position)
        wiring.require("branch edits", net)
        check_choice("component", self.component, (*wiring.branches, "residual"))
        suffix = wiring.sites[self.component]
        if self.heads is not None:
            wiring.require("head edits", net)
            n, given = net.model.cfg.n_heads, as_integers("heads", self.heads)
            if outside := [head for head in given if not -n <= head < n]:
                raise TrajectoryError(f"Head {listing(outside)} is out of range: the model has heads 0 to {n - 1}.")
            suffix, heads = f"{attention_module(net, self.component)}.hook_z", tuple(sorted({h % n for h in given}))
        plan.inside.append((self, layers))
        return Site(plan, suffix, layers, heads, self.position)


@dataclass(frozen=True)
class Site:
    """A resolved place to read and write."""

    plan: Plan
    suffix: str
    layers: tuple[int, ...]
    heads: tuple[int, ...] | None
    position: Position

    def positions(self, encoded: Encoded) -> range:
        """The positions that are written in one prompt."""
        return self.plan.positions(encoded, self.position)

    def record(self, encoded: Sequence[Encoded]) -> list[Tensor]:
        """These prompts' own activations here."""
        return self.plan.record(encoded, self.suffix, self.layers, self.position)

    def patch(self, slot: int, encoded: Encoded, values: Tensor | None, source: object = None) -> Patch:
        """The patch that writes `values`, which `source` identifies, into one prompt."""
        names = tuple(self.plan.net.hook(layer, self.suffix) for layer in self.layers)
        return Patch(slot, names, self.positions(encoded), (slot, source), self.heads, values)


def _one_source(source: Prompts) -> Prompt:
    first, *others = as_prompts(source)
    if others:
        raise TrajectoryError("Each target takes one source, not several. For their mean, use Ablate(reference=).")
    return first


def _described(prompts: Iterable[Prompt], *more: object) -> str:
    hashes = [prompt_hash(prompt) for prompt in prompts]
    return f"<{len(hashes)} prompt(s) {digest(hashes, *more)}>"


@dataclass(frozen=True, repr=False)
class Ablate(_Overwrite):
    """Replace a component's output with zeros, or with its mean over reference prompts.

    Attributes:
        component: ``"attention"``, ``"cross_attention"``, ``"mlp"``, or ``"residual"`` for a block's output.
        layers: The blocks.
        heads: Only these heads of the attention.
        position: ``"decision"``, ``"all"``, a span's name or a token index.
        reference: Prompts over which, at the same `position`, the mean is taken.

    Example:
        >>> edit = tlt.Ablate("attention", [2], heads=[0, 1], reference=prompts[:8])
        >>> ablated = tlt.trace(model, prompts, edits=[edit])
    """

    _: KW_ONLY
    reference: Prompts | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is not None:
            object.__setattr__(self, "reference", tuple(as_prompts(self.reference)))

    def __repr__(self) -> str:
        return self._repr("" if self.reference is None else f", reference={_described(as_prompts(self.reference))}")

    def join(self, plan: Plan, slot: int) -> None:
        site = self.site(plan)
        reference = [] if self.reference is None else [plan.encoder.encode(p) for p in as_prompts(self.reference)]
        n_positions = sum(len(site.positions(encoded)) for encoded in reference)

        @cache
        def mean() -> Tensor | None:
            chunks = (reference[start : start + 64] for start in range(0, len(reference), 64))
            total: Any = sum(part.double().sum(1, keepdim=True) for chunk in chunks for part in site.record(chunk))
            return (total / n_positions).to(plan.net.dtype) if reference else None

        plan.validators.append(site.positions)
        plan.patchers.append(lambda batch: [site.patch(slot, encoded, mean()) for encoded in batch])


@dataclass(frozen=True, repr=False)
class Substitute(_Overwrite):
    """Replace a component's output with what it is on a source prompt; later layers react.

    Attributes:
        component: See `Ablate`.
        layers: The blocks.
        source: One prompt for all targets. Or one for each (activation patching): a list in the
            targets' order, or a mapping from their ids. Sources run without the other edits.
        heads: Only these heads of the attention.
        position: See `Ablate`. Source and target must have as many tokens there.

    Example:
        >>> edit = tlt.Substitute("mlp", [2, 3], source=prompts[0])
        >>> patched = tlt.trace(model, prompts, edits=[edit])
    """

    source: Prompts | Mapping[str, Prompt | str]

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.source
        if isinstance(given, Mapping):
            given = {str(id): _one_source(source) for id, source in given.items()}
        elif isinstance(given, Prompt | str):
            given = as_prompts(given)[0]
        else:
            given = tuple(_one_source(source) for source in given)
        object.__setattr__(self, "source", given)

    def __repr__(self) -> str:
        given: Any = self.source
        if isinstance(given, Mapping):
            return self._repr(f", source={_described(given.values(), list(given))}")
        return self._repr(f", source={_described([given] if isinstance(given, Prompt) else given)}")

    def _sources(self, ids: Sequence[str]) -> Callable[[Any], Prompt]:
        given: Any = self.source
        if isinstance(given, Prompt):
            return lambda id: given
        if not isinstance(given, Mapping):
            if len(given) != len(ids):
                raise TrajectoryError(
                    f"Substitute has {len(given)} sources for {len(ids)} prompts. Give one, or one each."
                )
            given = dict(zip(ids, given, strict=True))
        if missing := [id for id in ids if id not in given] if ids else ["a batch without prompts"]:
            raise TrajectoryError(f"Substitute has no source for {listing(missing)}. Map every target's id to one.")
        return lambda id: given[id]

    def join(self, plan: Plan, slot: int) -> None:
        site, source_of, encode = self.site(plan), self._sources(plan.ids), cache(plan.encoder.encode)
        recorded: dict[Prompt, Tensor] = {}

        def validate(target: Encoded) -> None:
            source = encode(source_of(target.prompt.id))
            if (n := len(site.positions(source))) != (m := len(site.positions(target))):
                raise TrajectoryError(
                    f"At {self.position!r}, {target.prompt.name} has {m} tokens but its source has {n}. "
                    "They must have as many."
                )

        def patches(batch: Sequence[Encoded]) -> list[Patch]:
            for target in batch:
                validate(target)
            sources = [source_of(target.prompt.id) for target in batch]
            for stale in recorded.keys() - set(sources):
                del recorded[stale]
            new = [source for source in dict.fromkeys(sources) if source not in recorded]
            recorded.update(zip(new, site.record([encode(source) for source in new]), strict=True))
            return [site.patch(slot, t, recorded[s], s) for t, s in zip(batch, sources, strict=True)]

        plan.validators.append(validate)
        plan.patchers.append(patches)

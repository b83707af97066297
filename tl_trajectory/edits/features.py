"""`Features`: the units of a sparse autoencoder or a transcoder."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from ..errors import TrajectoryError, check_choice, check_flags, is_integer
from ..models.network import Network, short_hash
from ..models.wiring.hooks import Derived
from ..models.wiring.sites import BRANCHES, INPUT, MLP_INPUTS, OUTPUT, Site, block_of

NAMED = {INPUT: "residual_pre", OUTPUT: "residual", BRANCHES["attention"][0]: "attention", BRANCHES["mlp"][0]: "mlp"}


class Dictionary(Protocol):
    """Takes activations over (token, d) to features, and back."""

    def encode(self, activations: Tensor, /) -> Tensor: ...

    def decode(self, features: Tensor, /) -> Tensor: ...


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """A dictionary's features at one site. It stands where a component does, in maps, edits and ``keep=``.

    Changing the features f to f′ adds decode(f′) − decode(f) to the activation, so the dictionary's error stays.

    Attributes:
        dictionary: Anything with `encode` and `decode`. An object of ``sae-lens`` brings the other three itself.
        component: ``"residual"``, ``"residual_pre"``, ``"attention"`` or ``"mlp"``.
        transcoder: Whether it encodes the MLP's input, and decodes into its output.

    Example:
        >>> from types import SimpleNamespace
        >>> features = tlt.Features(SimpleNamespace(encode=lambda x: x.relu(), decode=lambda f: f), "residual", 1)
        >>> run = tlt.trace(model, prompts, keep=features, edits=tlt.Ablate(features, [3, 7]))
    """

    dictionary: Dictionary
    component: Literal["residual", "residual_pre", "attention", "mlp"] | None = None
    layer: int | None = None
    transcoder: bool = False

    def __post_init__(self) -> None:
        check_flags(transcoder=self.transcoder)
        if not all(callable(getattr(self.dictionary, name, None)) for name in ("encode", "decode")):
            raise TrajectoryError(
                f"A {type(self.dictionary).__name__} has no encode and decode, so it is no dictionary."
            )
        if self._configured("hook_name"):
            self._take_its_own_site()
        check_choice("component", self.component, ["mlp"] if self.transcoder else list(NAMED.values()))
        if not is_integer(self.layer):
            raise TrajectoryError(f"layer={self.layer!r} must be the block for which the dictionary was trained.")

    def _configured(self, name: str) -> object:
        config = getattr(self.dictionary, "cfg", None)
        return getattr(getattr(config, "metadata", None), name, None) or getattr(config, name, None)

    def _take_its_own_site(self) -> None:
        reads = str(self._configured("hook_name"))
        writes = str(self._configured("hook_name_out") or reads)
        layer = block_of(writes, "")
        component = NAMED.get(writes.split(".", 2)[-1])
        is_transcoder = reads != writes or reads.endswith(MLP_INPUTS)
        if layer is None or (is_transcoder and not reads.endswith(MLP_INPUTS)) or not (component or is_transcoder):
            raise TrajectoryError(f"The dictionary reads {reads}, but features lie in the stream, attention or an MLP.")
        component = component or "mlp"
        given = (self.component or component, layer if self.layer is None else self.layer)
        neighbour = {"residual": ("residual_pre", layer + 1), "residual_pre": ("residual", layer - 1)}.get(component)
        if given not in ((component, layer), neighbour) or self.transcoder > is_transcoder:
            raise TrajectoryError(
                f"The dictionary's configuration names {reads}, which is not {given[0]!r} in block {given[1]}"
                f"{' of a transcoder' * self.transcoder}. Pass the dictionary alone."
            )
        for name, value in zip(("component", "layer", "transcoder"), (*given, is_transcoder), strict=True):
            object.__setattr__(self, name, value)

    @cached_property
    def _tensors(self) -> list[Tensor]:
        dictionary = self.dictionary
        held = dictionary.state_dict() if isinstance(dictionary, nn.Module) else getattr(dictionary, "__dict__", {})
        return [value for value in held.values() if isinstance(value, Tensor) and value.is_floating_point()]

    def __repr__(self) -> str:
        samples = [torch.cat([own.flatten()[::97], own.flatten()[-1:]]) for own in self._tensors]
        kind = ", transcoder=True" * self.transcoder
        return f"Features(<{short_hash(*samples)[:8]}>, {self.component!r}, {self.layer}{kind})"

    def encode(self, activation: Tensor) -> Tensor:
        """The features of activations over (..., d)."""
        rows = activation.flatten(0, -2).to(self._tensors[0] if self._tensors else torch.float32)
        if dict(self._configured("model_from_pretrained_kwargs") or {}).get("center_writing_weights"):  # type: ignore[call-overload]
            rows = rows - rows.mean(-1, keepdim=True)
        return self.dictionary.encode(rows).unflatten(0, activation.shape[:-1])

    def decode(self, activation: Tensor, features: Tensor) -> Tensor:
        """What some features of this activation stand for. A normalising dictionary takes its scale from `encode`."""
        self.encode(activation)
        return self.dictionary.decode(features.flatten(0, -2)).unflatten(0, features.shape[:-1])

    def change(self, activation: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """What is added where the features of this activation change."""
        return self.decode(activation, new) - self.decode(activation, old)

    def site(self, net: Network, written: Site) -> Site:
        """The features' site, given that of their component."""
        reads = str(written.point)
        if self.transcoder:
            reads = str(self._configured("hook_name") or net.hook(written.layer, MLP_INPUTS[0]))
        if reads not in net.points:
            raise TrajectoryError(f"{net.name} has no hook point {reads}, which the transcoder reads.")
        probe = torch.linspace(-1, 1, written.shape[0], device=net.device)[None]
        try:
            with torch.no_grad():
                features = self.encode(probe)
                probe + self.decode(probe, features).to(probe).reshape(probe.shape)
        except RuntimeError as error:
            raise TrajectoryError(
                f"{self} does not fit the {written.shape[0]} numbers of {net.name}: {error}"
            ) from None
        point = Derived(self, reads, str(written.point), written.component, written.scale)
        return Site("features", written.layer, point, (features.shape[-1],))

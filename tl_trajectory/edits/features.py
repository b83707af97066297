"""`Features`: the units of a sparse autoencoder or a transcoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..errors import TrajectoryError, check_choice, check_flags, is_integer, listing, warn
from ..lenses.belonging import model_differences, transferred
from ..models.network import Network
from ..models.text.tokens import Encoder
from ..models.wiring.hooks import Derived
from ..models.wiring.sites import DICTIONARY_SITES, MIDPOINT, MLP_INPUTS, NORMALIZED, Site, block_of
from ..prompts.prompt import Prompt
from .coding import Coding, Dictionary
from .fingerprints import fingerprint

COMPONENTS = list(dict.fromkeys(DICTIONARY_SITES.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """A dictionary's features at one site. It stands where a component does, in maps, edits and ``keep=``.

    Changing the features f to f′ adds decode(f′) − decode(f) to the activation, so the dictionary's error stays.

    Attributes:
        dictionary: Anything with `encode` and `decode`. An object of ``sae-lens`` brings the other three itself,
            and is run as its configuration says: on its own model, with its BOS token and its weight processing.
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
        if hasattr(self.dictionary, "encode_with_predictions"):
            raise TrajectoryError(
                "A TemporalSAE reads earlier tokens too. Only dictionaries of one token are supported."
            )
        if self._configured("d_out") or self._configured("hook_name_out") not in (None, self._configured("hook_name")):
            object.__setattr__(self, "transcoder", True)
        if self._configured("hook_name"):
            self._take_its_own_site()
        check_choice("component", self.component, ["mlp"] if self.transcoder else COMPONENTS)
        if not is_integer(self.layer):
            raise TrajectoryError(f"layer={self.layer!r} must be the block for which the dictionary was trained.")

    def __repr__(self) -> str:
        parts = (self.dictionary.encode, self.dictionary.decode, self.dictionary, *sorted(self._loading.items()))
        identity = fingerprint(parts, into_objects=True)
        kind = ", transcoder=True" * self.transcoder
        return f"Features(<{identity}>, {self.component!r}, {self.layer}{kind})"

    def _configured(self, name: str) -> Any:
        config = getattr(self.dictionary, "cfg", None)
        value = getattr(getattr(config, "metadata", None), name, None)
        return getattr(config, name, None) if value is None else value

    @property
    def _loading(self) -> dict[str, Any]:
        """How the model was loaded for training. sae-lens does only the processing that this asks for."""
        return dict(self._configured("model_from_pretrained_kwargs") or {})

    def _take_its_own_site(self) -> None:
        reads = str(self._configured("hook_name"))
        writes = self._configured("hook_name_out")
        layer = block_of(reads, "")
        component = DICTIONARY_SITES.get(_suffix(reads))
        if layer is None or not (component or self.transcoder) or self._configured("hook_head_index") is not None:
            raise TrajectoryError(
                f"A dictionary at {reads} is not supported. These sites of a block are: {listing(DICTIONARY_SITES)}."
            )
        if self.transcoder:
            outputs = [f"blocks.{layer}.{name}" for name, own in DICTIONARY_SITES.items() if own == "mlp"]
            if _suffix(reads) not in (*MLP_INPUTS, MIDPOINT) or writes not in (None, *outputs):
                raise TrajectoryError(
                    f"A transcoder from {reads} to {writes or outputs[0]} is not supported. It must lead from an MLP's "
                    "input to that MLP's output."
                )
            component = "mlp"
        given = (self.component or component, layer if self.layer is None else self.layer)
        neighbours = {"residual": ("residual_pre", layer + 1), "residual_pre": ("residual", layer - 1)}
        if given not in ((component, layer), neighbours.get(str(component))):
            raise TrajectoryError(
                f"The dictionary's configuration names {reads}, which is not {given[0]!r} in block {given[1]}. "
                "Pass the dictionary alone."
            )
        object.__setattr__(self, "component", given[0])
        object.__setattr__(self, "layer", given[1])

    def _wants_bos(self, encoder: Encoder) -> bool | None:
        """None where the configuration does not say, or cannot be followed."""
        wanted = self._configured("prepend_bos")
        if wanted and encoder.tokenizer.bos_token_id is None:
            warn(f"The dictionary's configuration asks for a BOS token, but {encoder.net.name} has none to feed.")
            return None
        return None if wanted is None else bool(wanted)

    def _reads(self, net: Network, written: Site) -> str:
        """The hook point that holds what the dictionary was trained on, but for its mean."""
        named = self._configured("hook_name")
        output = self._configured("hook_name_out") or (None if self.transcoder else named)
        # In some families a branch's own output is normalised or scaled before it joins the stream.
        is_branch = output and self.component in ("attention", "mlp")
        if is_branch and net.points.get(str(output)) is not net.points[str(written.point)]:
            raise TrajectoryError(f"A dictionary at {output} is not supported in {net.name}, only at {written.point}.")
        if not self.transcoder:
            return str(written.point)
        suffix = _suffix(named) if named else MLP_INPUTS[0]
        is_folded = self._loading.get("fold_ln") and _supports(net, "fold_ln") and suffix != MIDPOINT
        reads = net.hook(written.layer, NORMALIZED if is_folded else suffix)
        if reads not in net.points:
            raise TrajectoryError(f"{net.name} has no hook point {reads}, which the transcoder reads.")
        return reads

    def _transfer(self, encoder: Encoder, reads: str, has_bos: bool) -> str:
        """Refuse a model that is not the one of training, or is run otherwise; or say how it differs, as of a lens."""
        net = encoder.net
        trained = {"model": self._configured("model_name") or net.name, "revision": self._loading.get("revision")}
        differences = model_differences(trained, net)
        if reads.endswith(MLP_INPUTS):
            is_moved_by_processing = not reads.endswith(NORMALIZED)
        else:
            is_moved_by_processing = _can_center(net) and not self._loading.get("center_writing_weights")
        if is_moved_by_processing and net.weight_processing != "none":
            differences.append("on the published weights, as far as it says, but this model's are folded or centred")
        if (wanted := self._wants_bos(encoder)) not in (None, has_bos):
            differences.append(f"{'with' if wanted else 'without'} a BOS token, as under bos={wanted}")
        return transferred("dictionary", differences, net, encoder.settings.transfer)

    def _site(self, encoder: Encoder, written: Site) -> Site:
        """The features' site, given that of their component."""
        net = encoder.net
        reads = self._reads(net, written)
        self._transfer(encoder, reads, feeds_bos(encoder))
        centers = self._loading.get("center_writing_weights") and _can_center(net) and not reads.endswith(MLP_INPUTS)
        coding = Coding(self.dictionary, bool(centers))
        width = written.shape[0]
        token = torch.linspace(-1, 1, width, device=net.device)
        batches = [torch.stack([token, size * token.flip(0)]) for size in (0.01, 100)]
        try:
            with torch.no_grad():
                features, beside_another = map(coding.encode, batches)
                coding.reconstruct(batches[0], features).reshape(2, width)
        except (RuntimeError, ValueError) as error:
            raise TrajectoryError(f"{self} does not fit the {width} numbers of {net.name}: {error}") from None
        if not torch.allclose(features[0], beside_another[0], rtol=1e-3, atol=1e-5):
            raise TrajectoryError(
                f"{self} gives a token features that depend on its batch or on chance, or are NaN. Use its form for "
                "inference, and call its eval()."
            )
        point = Derived(coding, reads, str(written.point), written.component, written.scale)
        return Site("features", written.layer, point, (features.shape[-1],))


def feeds_bos(encoder: Encoder) -> bool:
    tokens, _ = encoder.tokens_of(Prompt("any"))
    return bool(tokens[0][0] == encoder.tokenizer.bos_token_id)


def _suffix(hook_name: str) -> str:
    return hook_name.split(".", 2)[-1]


def _supports(net: Network, processing: str) -> bool:
    return not net.is_bridge or getattr(net.model.adapter, f"supports_{processing}", True)


def _can_center(net: Network) -> bool:
    """Whether TransformerLens centres this model's stream when asked to. It does so only ahead of layer norms."""
    config = net.model.cfg
    has_layer_norms = config.normalization_type in ("LN", "LNPre") and not getattr(config, "final_rms", False)
    return has_layer_norms and _supports(net, "center_writing_weights")

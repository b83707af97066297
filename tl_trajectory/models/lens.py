"""Lenses: ways to read the stream of an inner layer through the model's unembedding."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from ..errors import TrajectoryError, warn
from .network import Network, tensor_bytes
from .unembedding import Unembedding

LensChoice = Literal["norm", "raw"] | str | Path
Streams = Float[Tensor, "batch layer d"]


@dataclass(frozen=True)
class Lens:
    """An unembedding, and what is done to each layer's stream before it.

    Streams are the outputs of consecutive blocks from `first` on, where -1 stands for the embeddings.

    Attributes:
        name: What a result records.
        translators: Of a tuned lens: weights and biases for the input of each block, and zeros for the last output.
    """

    unembedding: Unembedding
    name: str = "norm"
    translators: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, net: Network, choice: LensChoice = "norm") -> "Lens":
        """The lens ``"norm"`` or ``"raw"``, or the tuned lens in a folder."""
        unembedding = Unembedding.of(net)
        if choice == "norm":
            return cls(unembedding)
        if net.weight_processing != "none":
            raise TrajectoryError(
                f"lens={choice!r} needs the published weights, but this model's are folded or centred. "
                "Load it with tlt.load_model."
            )
        if choice == "raw":  # a masked language model has no final norm: the one in its head stays
            return cls(unembedding if unembedding.transform else replace(unembedding, norm=None), "raw")
        weights, biases = map(unembedding.widen, _read_tuned_lens(Path(choice), net))
        digest = hashlib.sha256(tensor_bytes(weights.float()) + tensor_bytes(biases.float())).hexdigest()
        return cls(unembedding, f"tuned {digest[:16]}", (weights, biases))

    def features(self, streams: Streams, first: int = 0) -> Float[Tensor, "batch layer features"]:
        """What the unembedding's matrix multiplies."""
        return self.unembedding.features(self._translated(streams, first))

    def pull_back(self, direction: Float[Tensor, "batch layer features"], streams: Streams, first: int = 0) -> Streams:
        """Carry a direction in feature space back to the stream, holding the norm's scale at `streams`."""
        direction = self.unembedding.pull_back(direction, self._translated(streams, first))
        if self.translators is None:
            return direction
        weights = self.translators[0][first + 1 : first + 1 + streams.shape[1]]
        return direction + einsum(direction, weights, "b l o, l o i -> b l i")

    def _translated(self, streams: Streams, first: int) -> Streams:
        streams = self.unembedding.widen(streams)
        if self.translators is None:
            return streams
        weights, biases = (part[first + 1 : first + 1 + streams.shape[1]] for part in self.translators)
        return streams + einsum(streams, weights, "b l i, l o i -> b l o") + biases


def check_lens(lens: object) -> None:
    """Refuse anything but the name of a lens, or the folder of a tuned one."""
    is_folder = isinstance(lens, str | Path) and (Path(lens) / "config.json").is_file()
    if lens not in ("norm", "raw") and not is_folder:
        raise TrajectoryError(f"lens={lens!r} is not known. Use 'norm', 'raw' or the folder of a tuned lens.")


def _read_tuned_lens(folder: Path, net: Network) -> tuple[Tensor, Tensor]:
    """Translators for the input of each block, and a zero one for the last block's output."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        params = torch.load(folder / "params.pt", map_location="cpu", weights_only=True)
        shape = (config["num_hidden_layers"], config["d_model"])
        weights, biases = ([params[f"{i}.{part}"] for i in range(shape[0])] for part in ("weight", "bias"))
    except Exception as error:  # torch reports a damaged or unsafe file in many ways
        raise TrajectoryError(
            f"{folder} is no tuned lens: it needs config.json, and params.pt with plain tensors "
            f"({type(error).__name__})."
        ) from error
    if shape != (net.n_layers, net.model.cfg.d_model) or weights[0].shape != (shape[1],) * 2:
        raise TrajectoryError(
            f"The lens in {folder} has {shape[0]} layers of width {shape[1]}, but {net.name} has "
            f"{net.n_layers} of width {net.model.cfg.d_model}."
        )
    base = Path(str(config.get("base_model_name_or_path"))).name
    if base.lower() != Path(net.name).name.lower():
        warn(f"The lens in {folder} was trained for {base}, and is applied to {net.name}.")
    return torch.stack([*weights, torch.zeros_like(weights[0])]), torch.stack([*biases, torch.zeros_like(biases[0])])

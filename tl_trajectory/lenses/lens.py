"""Lenses: ways to read the stream of an inner layer through the model's unembedding."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from einops import einsum
from jaxtyping import Float
from torch import Tensor

from ..errors import TrajectoryError
from ..models.network import Network
from ..models.unembedding import Unembedding
from ..results.provenance import UNFITTED
from ..results.record import Record
from .belonging import model_differences, transferred
from .jacobian import as_translators, is_jacobian
from .tuned import CONFIG, TunedLens

LensChoice = Literal["norm", "raw"] | str | Path | TunedLens
Streams = Float[Tensor, "batch layer d"]


@dataclass(frozen=True)
class Lens:
    """An unembedding, and what is done to each layer's stream before it.

    Streams are the outputs of consecutive blocks from `first` on, where -1 stands for the embeddings.

    Attributes:
        name: What a result records.
        translators: Of a tuned lens: weights and biases for the input of each block, and zeros for the last output.
        doubts: What `fit_lens` warned of.
        transfer: Where it came from, if it was fitted on another model.
    """

    unembedding: Unembedding
    name: str = "norm"
    translators: tuple[Tensor, Tensor] | None = None
    doubts: tuple[str, ...] = ()
    transfer: str = ""

    @classmethod
    def of(cls, net: Network, choice: LensChoice = "norm", transfer: bool = False) -> "Lens":
        """The lens ``"norm"`` or ``"raw"``, or a tuned one, which may be in a folder."""
        check_lens(choice)
        unembedding = Unembedding.of(net)
        if choice == "norm":
            return cls(unembedding)
        require_published_weights(net, f"lens={choice!r}")
        if choice == "raw":  # a masked language model has no final norm: the one in its head stays
            return cls(unembedding if unembedding.transform else replace(unembedding, norm=None), "raw")
        choice = as_translators(choice, net) if is_jacobian(choice) else choice
        tuned = choice if isinstance(choice, TunedLens) else TunedLens.read(Path(choice).expanduser())
        _require_shape(tuned, net)
        fitted = {"model": tuned.model, **tuned.fit.attrs}
        origin = transferred("lens", model_differences(fitted, net), net, transfer)
        weights, biases = map(unembedding.widen, tuned.translators())
        return cls(unembedding, tuned.name, (weights, biases), tuple(Record(fitted).doubts), origin)

    def features(
        self, streams: Streams, first: int = 0, scale_of: Streams | None = None
    ) -> Float[Tensor, "batch layer features"]:
        """What the unembedding's matrix multiplies. With `scale_of`, the norm divides by the scale of those streams."""
        scale_of = None if scale_of is None else self._translated(scale_of, first)
        return self.unembedding.features(self._translated(streams, first), scale_of)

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
        weights, biases = self.translators
        layers = slice(first + 1, first + 1 + streams.shape[1])
        return streams + einsum(streams, weights[layers], "b l i, l o i -> b l o") + biases[layers]


def require_published_weights(net: Network, what: str) -> None:
    """Refuse a model whose stream is not that of the checkpoint."""
    if net.weight_processing != "none":
        raise TrajectoryError(
            f"{what} needs the published weights, but this model's are folded or centred. Load it with tlt.load_model."
        )


def check_lens(lens: object) -> None:
    """Refuse anything but the name of a lens, a fitted one, or the folder of a tuned one."""
    is_folder = isinstance(lens, str | Path) and (Path(lens).expanduser() / CONFIG).is_file()
    is_named = isinstance(lens, str) and lens in UNFITTED
    if not (is_named or is_folder or isinstance(lens, TunedLens) or is_jacobian(lens)):
        raise TrajectoryError(
            f"lens={lens!r} is not known. Use 'norm', 'raw', the result of fit_lens, the folder of a tuned lens, or a "
            "Jacobian lens."
        )


def _require_shape(lens: TunedLens, net: Network) -> None:
    width = net.model.cfg.d_model
    if (lens.weights.shape, lens.biases.shape) != ((net.n_layers, width, width), (net.n_layers, width)):
        raise TrajectoryError(
            f"The lens of {Path(lens.model).name} has {len(lens.weights)} layers of width {lens.weights.shape[-1]}, "
            f"but {net.name} has {net.n_layers} of width {width}."
        )

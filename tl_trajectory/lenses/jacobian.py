"""The Jacobian lens of TransformerLens, as translators.

It reads block l through the mean Jacobian J of the last block's output. That is the translator of block l + 1, with
W = J − I and no bias.
"""

import json
from pathlib import Path
from typing import Any

import torch
import xarray as xr

from ..errors import TrajectoryError, listing, warn
from ..models.network import Network
from .tuned import TunedLens


def is_jacobian(choice: object) -> bool:
    """Whether the user's lens is a `JacobianLens`, or may be the file of one."""
    return hasattr(choice, "jacobians") or (isinstance(choice, str | Path) and Path(choice).expanduser().is_file())


def as_translators(choice: object, net: Network) -> TunedLens:
    """Layers for which it has no matrix are read plainly."""
    lens: Any = _read(Path(choice).expanduser()) if isinstance(choice, str | Path) else choice
    last = net.n_layers - 1
    width = net.model.cfg.d_model
    fits = all(0 <= layer < last and matrix.shape == (width, width) for layer, matrix in lens.jacobians.items())
    if not fits or lens.metadata.get("target_layer", last) != last:
        raise TrajectoryError(
            f"This Jacobian lens does not lead to block {last} of a stream of width {width}, so it is not {net.name}'s."
        )
    weights = torch.zeros(net.n_layers, width, width, device="cpu")
    for layer, matrix in lens.jacobians.items():
        weights[layer + 1] = matrix.float() - torch.eye(width, device="cpu")
    doubts = []
    if lacking := sorted(set(range(last)) - lens.jacobians.keys()):
        doubts.append(f"The Jacobian lens has no matrix for layer {listing(lacking)}, so the plain lens reads there.")
        warn(doubts[0])
    fit = xr.Dataset(attrs={"doubts": json.dumps(doubts), "revision": lens.metadata.get("model_revision") or ""})
    biases = weights.new_zeros(weights.shape[:2])
    return TunedLens(str(lens.metadata.get("model_name") or ""), weights, biases, fit, "jacobian")


def _read(path: Path) -> object:
    try:
        from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

        return JacobianLens.load(str(path))
    except Exception as error:  # torch reports a damaged or unsafe file in many ways
        raise TrajectoryError(
            f"{path} is no Jacobian lens that TransformerLens can read ({type(error).__name__}). "
            "For a tuned lens, pass its folder."
        ) from error

"""Tuned lenses, and the folder format of the ``tuned-lens`` package."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from ..errors import TrajectoryError
from ..results.atomic import refuse_existing, write_bytes
from ..results.files import read, save

CONFIG = "config.json"
PARAMETERS = "params.pt"
FIT = "fit.nc"


@dataclass(frozen=True, eq=False)
class TunedLens:
    """A translator for the input h of each block: h + h·Wᵀ + b. Pass it as ``lens=``.

    Attributes:
        model: The name of the model for which it was made.
        fit: From `fit_lens`: by layer, the held-out `kl` beside the plain lens's `plain_kl`.
    """

    model: str
    weights: Float[Tensor, "block d d"] = field(repr=False)
    biases: Float[Tensor, "block d"] = field(repr=False)
    fit: xr.Dataset = field(default_factory=xr.Dataset, repr=False)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write a folder that ``lens=`` and the ``tuned-lens`` package read."""
        folder = Path(folder).expanduser()
        refuse_a_lens_in(folder, overwrite)
        n_blocks, width = self.biases.shape
        parameters = {}
        for block in range(n_blocks):
            parameters[f"{block}.weight"] = self.weights[block].clone()
            parameters[f"{block}.bias"] = self.biases[block].clone()
        buffer = io.BytesIO()
        torch.save(parameters, buffer)
        write_bytes(folder / PARAMETERS, buffer.getvalue())
        if self.fit:
            save(self.fit, folder / FIT, overwrite=True)
        config = {
            "base_model_name_or_path": self.model,
            "d_model": width,
            "num_hidden_layers": n_blocks,
            "bias": True,
            "lens_type": "linear_tuned_lens",
        }
        write_bytes(folder / CONFIG, json.dumps(config).encode())
        return folder

    @classmethod
    def read(cls, folder: Path) -> "TunedLens":
        """The lens in a folder. Reading runs no code."""
        try:
            config = json.loads((folder / CONFIG).read_bytes())
            parameters = torch.load(folder / PARAMETERS, map_location="cpu", weights_only=True)
            blocks = range(config["num_hidden_layers"])
            weights = torch.stack([parameters[f"{block}.weight"] for block in blocks])
            biases = torch.stack([parameters[f"{block}.bias"] for block in blocks])
        except Exception as error:  # torch reports a damaged or unsafe file in many ways
            raise TrajectoryError(
                f"{folder} is no tuned lens: it needs {CONFIG}, and {PARAMETERS} with plain tensors "
                f"({type(error).__name__})."
            ) from error
        fit = read(folder / FIT) if (folder / FIT).exists() else xr.Dataset()
        return cls(str(config.get("base_model_name_or_path")), weights, biases, fit)


def refuse_a_lens_in(folder: Path, overwrite: bool) -> None:
    """Keep an earlier lens unless asked, and always a config.json that is something else's, such as a model's."""
    if (folder / CONFIG).exists() and not (folder / PARAMETERS).exists():
        raise TrajectoryError(f"{folder / CONFIG} is no lens's. Give the lens a folder of its own.")
    for name in (PARAMETERS, FIT):
        refuse_existing(folder / name, overwrite)

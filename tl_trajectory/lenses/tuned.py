"""Tuned lenses, and the folder format of the ``tuned-lens`` package."""

import io
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from ..errors import TrajectoryError
from ..models.network import short_hash
from ..results.storage.atomic import refuse_existing, write_bytes
from ..results.storage.files import read, save
from ..results.storage.folder import PARAMETERS, refuse_sharing
from ..results.storage.outputs import remove_outputs

CONFIG = "config.json"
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
    kind: Literal["tuned", "jacobian"] = "tuned"

    def translators(self) -> tuple[Tensor, Tensor]:
        """The weights and the biases, with zeros for the last block's output."""
        return pad(self.weights, (0, 0, 0, 0, 0, 1)), pad(self.biases, (0, 0, 0, 1))

    @property
    def name(self) -> str:
        """What a result records: a hash of the translators."""
        weights, biases = self.translators()
        return f"{self.kind} {short_hash(weights.float(), biases.float())}"

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write a folder that ``lens=`` and the ``tuned-lens`` package read.

        A folder that holds other work needs `overwrite`. A run or an analysis then stays, without its tables.
        """
        folder = Path(folder).expanduser()
        refuse_occupied(folder, overwrite)
        n_blocks, width = self.biases.shape
        parameters = {}
        for block in range(n_blocks):
            parameters[f"{block}.weight"] = self.weights[block].clone()
            parameters[f"{block}.bias"] = self.biases[block].clone()
        buffer = io.BytesIO()
        torch.save(parameters, buffer)
        remove_outputs(folder)
        # In this order, a save that is cut short leaves files that disagree, and never weights that go unchecked.
        is_described = self.fit.attrs.get("lens") == self.name
        if is_described:
            save(self.fit, folder / FIT, overwrite=True)
        write_bytes(folder / PARAMETERS, buffer.getvalue())
        if not is_described:
            (folder / FIT).unlink(missing_ok=True)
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
        _require_intact(folder / PARAMETERS)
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
        if revision := config.get("base_model_revision"):
            fit.attrs["revision"] = revision
        lens = cls(str(config.get("base_model_name_or_path") or ""), weights, biases, fit)
        if "lens" in fit.attrs and fit.attrs["lens"] != lens.name:
            raise TrajectoryError(
                f"{folder / PARAMETERS} is damaged, or was replaced: it does not hold the lens that {FIT} describes. "
                f"Restore it, or fit the lens again. If you replaced it on purpose, delete {FIT}."
            )
        return lens


def _require_intact(path: Path) -> None:
    """torch reads its archive without looking at the checksums in it."""
    if not zipfile.is_zipfile(path):
        return
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # a damaged header is reported in many ways
        if archive.testzip() is None:
            return
    raise TrajectoryError(f"{path} is damaged: its checksum does not match. Restore it, or fit the lens again.")


def refuse_occupied(folder: Path, overwrite: bool) -> None:
    """Keep earlier work unless asked, and always a config.json that is something else's, such as a model's."""
    if folder.is_file():
        raise TrajectoryError(f"{folder} is a file, but a lens needs a folder. Choose another name.")
    if (folder / CONFIG).exists() and not (folder / PARAMETERS).exists():
        raise TrajectoryError(f"{folder / CONFIG} is no lens's. Give the lens a folder of its own.")
    refuse_sharing(folder, "a lens", overwrite)
    for name in (PARAMETERS, FIT):
        refuse_existing(folder / name, overwrite)

"""Compact coordinates in which logit vectors keep their lengths and angles.

With W centred over the vocabulary and R the symmetric root of WᵀW, ``R·n`` has the geometry of
``W·n`` in d dimensions. The root is unique, so coordinates agree between machines.
"""

import hashlib
import io
import os
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import platformdirs
import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import TrajectoryError
from ..models.kernels import fastest_linear
from ..models.network import tensor_bytes
from ..models.unembedding import CHUNK, Unembedding
from ..results.storage.atomic import write_bytes

STRIP = 192
_recent: OrderedDict[bytes, "Basis"] = OrderedDict()
_recent_lock = threading.Lock()


@dataclass(frozen=True)
class Basis:
    """The compact coordinates of one unembedding over one vocabulary.

    Attributes:
        key: A hash of the unembedding's weights and of the vocabulary.
        tokens: The vocabulary's token ids; None for all.
        mean_row: With `mean_bias`, gives the mean logit from features.
        cross: Centred Wᵀ times the centred bias; with `bias_energy`, what the bias adds to a dot product.
        is_centered: Whether W was already centred, so that the published mean logit is lost.
    """

    key: str
    tokens: Tensor | None
    size: int
    root: Tensor
    mean_row: Tensor
    mean_bias: Tensor
    cross: Tensor
    bias_energy: Tensor
    is_centered: bool

    @cached_property
    def inverse(self) -> Tensor:
        inverse = torch.linalg.pinv(self.root.cpu().double(), rtol=1e-7, hermitian=True)
        return inverse.to(self.root.dtype).to(self.root.device)

    def reading(self, rows: Float[Tensor, "token features"]) -> Float[Tensor, "token axis"]:
        """For rows of W, the vectors whose products with a compact update are those tokens' logit changes."""
        return torch.cat([(rows - self.mean_row) @ self.inverse, torch.full_like(rows[:, :1], self.size**-0.5)], 1)

    def to_vocabulary(
        self, unembedding: Unembedding, vectors: Float[Tensor, "*batch axis"]
    ) -> Float[Tensor, "*batch vocabulary"]:
        """Logit changes from compact ones, whose last axis is √V times their mean."""
        vectors = unembedding.widen(vectors.to(self.root.dtype))
        features = vectors[..., :-1] @ self.inverse
        centered = torch.cat([features @ (rows - self.mean_row).T for rows, _ in unembedding.chunks(self.tokens)], -1)
        return centered + vectors[..., -1:] / self.size**0.5


def basis_of(unembedding: Unembedding, tokens: list[int] | None = None) -> Basis:
    """The basis of an unembedding; the costly part is kept in the user's cache folder."""
    weight = unembedding.weight
    setting = repr((unembedding.scale, tokens, weight.shape)).encode()
    # One product with W notices changed weights at a fraction of the cost of hashing them.
    probe = torch.linspace(-1, 2, weight.shape[1], device=weight.device, dtype=weight.dtype)[None]
    sample = tensor_bytes(fastest_linear(probe)(probe, weight, None)) + tensor_bytes(unembedding.bias)
    key = hashlib.sha256(setting + str(weight.device).encode() + sample).digest()
    with _recent_lock:
        if key not in _recent:
            _recent[key] = _build(unembedding, tokens, setting)
            while len(_recent) > 2:
                _recent.popitem(last=False)
        return _recent[key]


def _build(unembedding: Unembedding, token_list: list[int] | None, setting: bytes) -> Basis:
    hasher = hashlib.sha256(setting)
    for part in unembedding.weight.split(max(1, CHUNK // unembedding.weight.shape[1])):
        hasher.update(part.float().contiguous().cpu().numpy())
    key = hasher.hexdigest()[:24]
    tokens = None if token_list is None else torch.tensor(token_list, device=unembedding.weight.device)
    bias = unembedding.bias if tokens is None else unembedding.bias[tokens]
    centered_bias = bias - bias.mean()
    by_chunk = [torch.stack([rows.sum(0), (part - bias.mean()) @ rows]) for rows, part in unembedding.chunks(tokens)]
    total, cross = torch.stack(by_chunk).sum(0)
    mean_row = total / len(bias)
    root = _root(unembedding, tokens, mean_row, key)
    typical_row = root.norm() / len(bias) ** 0.5
    is_centered = bool(mean_row.norm() < 0.02 * typical_row / len(bias) ** 0.5)
    return Basis(key, tokens, len(bias), root, mean_row, bias.mean(), cross, centered_bias.square().sum(), is_centered)


def _root(unembedding: Unembedding, tokens: Tensor | None, mean_row: Tensor, key: str) -> Tensor:
    path = Path(os.environ.get("TL_TRAJECTORY_CACHE") or platformdirs.user_cache_dir("tl_trajectory")) / f"v1-{key}.npz"
    with suppress(Exception), path.open("rb") as file:  # absent or damaged (the archive has a checksum): compute it
        return unembedding.widen(torch.from_numpy(np.load(file)["root"]))
    device = mean_row.device if mean_row.dtype == torch.float64 else "cpu"
    gram = torch.zeros(len(mean_row), len(mean_row), dtype=torch.float64, device=device)
    for rows, _ in unembedding.chunks(tokens):
        centered = (rows - mean_row).to(device).double()
        for end in range(STRIP, len(gram) + STRIP, STRIP):  # only the lower triangle is read
            gram[end - STRIP : end, :end].addmm_(centered[:, end - STRIP : end].T, centered[:, :end])
    if not gram.isfinite().all():
        raise TrajectoryError("The model's unembedding holds NaN or infinite values. Check its weights.")
    values, vectors = torch.linalg.eigh(gram)
    root = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
    buffer = io.BytesIO()
    np.savez(buffer, root=root.cpu().numpy())
    with suppress(TrajectoryError):  # a cache that cannot be written only costs time
        write_bytes(path, buffer.getvalue())
    return unembedding.widen(root)

"""Geometry that needs the vocabulary back: top tokens, the permutation control, and one token's span map."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from ...analysis.geometry.aggregate import BY_SPAN, span_slopes
from ...analysis.geometry.states import from_layer_zero, updates, with_states
from ...engine.selfcheck import checked
from ...errors import TrajectoryError, check_choice, check_count, check_seed, refuse_mapping
from ...lenses.basis import basis_of
from ...models.loading.load_model import ModelOrName, load_model
from ...models.loading.origins import plain_tokenizer
from ...models.network import Network, taking_turns
from ...models.text.option_tokens import single_token
from ...models.unembedding import Unembedding
from ...results.provenance import provenance
from ...results.record import Record
from ...results.schema import Array, objects, with_variables
from ...results.selection import require
from ...stats.groups import By, Groups
from ...stats.intervals import ratio


class _VocabularyMap:
    """The way back from a result's compact coordinates, checked to be those of this model."""

    def __init__(self, model: ModelOrName, result: xr.Dataset, basis: str) -> None:
        net = Network(load_model(model) if isinstance(model, str | Path) else model, result.attrs["stack"])
        checked(net).require("readout", net)
        self.unembedding = Unembedding.of(net)
        self.tokenizer = plain_tokenizer(net.model)
        self.basis = basis_of(self.unembedding, Record(result).vocabulary)
        if self.basis.key != basis.split("/")[0]:
            raise TrajectoryError(
                f"This result is from {result.attrs['model']} in {result.attrs['dtype']}, whose head differs from "
                f"that of {net.name}. Pass the model that was traced."
            )
        self.ids = np.arange(self.basis.size) if self.basis.tokens is None else self.basis.tokens.cpu().numpy()

    def logits(self, vectors: Array) -> Array:
        """Compact vectors over the vocabulary."""
        return self.basis.to_vocabulary(self.unembedding, torch.from_numpy(vectors)).cpu().numpy()


@taking_turns
def centroid_tokens(
    model: ModelOrName, result: xr.Dataset, n: int = 10, *, contrast: tuple[str | float, str | float] | None = None
) -> xr.Dataset:
    """The tokens that each centroid raises and lowers most, over (group, layer, side, rank).

    Gives `token`, `token_id` and `change` (in logits), from layer 1.

    Args:
        model: The model that was traced.
        result: From `aggregate` or `similarity`.
        n: Tokens on each side.
        contrast: Two groups. The one centroid is then the first's minus the second's.

    Example:
        >>> tokens = tlt.centroid_tokens(model, tlt.aggregate(run, by="subject"), 3, contrast=("biology", "physics"))
        >>> tokens.token.sel(side="top").shape[1:]
        (3, 3)
    """
    check_count("n", n)
    result = require(result, "centroid", kind="similarity" if result.attrs.get("kind") == "similarity" else "geometry")
    centroid = result["centroid"] if "group" in result.dims else result["centroid"].expand_dims("group")
    centroid = centroid.drop_sel(layer=0, errors="ignore")
    vocabulary = _VocabularyMap(model, result, result.attrs["basis"])
    names = list(centroid["group"].values)
    vectors = centroid.values
    if contrast is not None:
        if isinstance(contrast, str) or len(contrast) != 2:
            raise TrajectoryError(f"contrast={contrast!r} must be two groups.")
        for name in contrast:
            check_choice("contrast", name, names)
        vectors = vectors[[names.index(contrast[0])]] - vectors[names.index(contrast[1])]
        names = ["{} − {}".format(*contrast)]
    n = min(n, len(vocabulary.ids))
    ids = np.empty((*vectors.shape[:2], 2, n), int)
    change = np.empty((*vectors.shape[:2], 2, n))
    for group, vector in enumerate(vectors):
        logits = torch.from_numpy(vocabulary.logits(vector))
        for side, largest in enumerate((True, False)):
            extreme = logits.topk(n, largest=largest)
            change[group, :, side] = extreme.values.numpy()
            ids[group, :, side] = vocabulary.ids[extreme.indices.numpy()]
    text = objects(vocabulary.tokenizer.decode([id]) for id in ids.ravel().tolist()).reshape(ids.shape)
    still = ~vectors.any(-1)  # a zero update favours no token
    text[still] = ""
    ids[still] = -1
    change[still] = np.nan
    dims = ("group", "layer", "side", "rank")
    coords = {"group": objects(names), "layer": centroid["layer"].values, "side": objects(["top", "bottom"])}
    token_table = xr.Dataset(coords=coords, attrs=provenance("centroid_tokens", result))
    return with_variables(token_table, {"token": (dims, text), "token_id": (dims, ids), "change": (dims, change)})


@taking_turns
def permutation_control(model: ModelOrName, geometry: xr.Dataset, *, seed: int = 0) -> xr.DataArray:
    """Coherence with the original centroids after permuting the updates' vocabulary dimensions, over (group, layer).

    Example:
        >>> control = tlt.permutation_control(model, tlt.aggregate(run))
    """
    check_seed(seed)
    geometry = require(geometry, "direction", kind="geometry")
    vocabulary = _VocabularyMap(model, geometry, geometry.attrs["basis"])
    order = np.random.default_rng(seed).permutation(len(vocabulary.ids))
    values = []
    for pair in zip(geometry["direction"].values, geometry["centroid"].values, strict=True):
        direction, centroid = vocabulary.logits(np.stack(pair))
        values.append(ratio((direction[:, order] * centroid).sum(-1), np.linalg.norm(centroid, axis=-1)))
    attrs = provenance("permutation_control", geometry, seed=seed)
    return xr.DataArray(np.stack(values), geometry["coherence"].coords, ("group", "layer"), "permuted_coherence", attrs)


@taking_turns
def token_span_map(
    model: ModelOrName, run: xr.Dataset, token: str | int | Sequence[str | int], *, by: By = None, center: bool = True
) -> xr.Dataset:
    """The mean and the variance over prompts of a token's logit change per layer, over each span of layers.

    Gives `span_token_mean` and `span_token_variance` over (group, start, end).

    Args:
        model: The model that was traced.
        run: A run with states.
        token: A token's text or id, or one for each prompt.
        by: See `aggregate`.
        center: See `aggregate`. False gives the token's raw logit.

    Example:
        >>> maps = tlt.token_span_map(model, run, " A")
    """
    (run,) = with_states([run], center)
    vocabulary = _VocabularyMap(model, run, run["basis"].values[0])
    groups = Groups.to_pool(run, by)
    n = run.sizes["prompt"]
    refuse_mapping("token", token, "one token, or a list in the prompts' order")
    token_by_prompt = [token] * n if isinstance(token, str | int | np.integer) else list(token)
    if len(token_by_prompt) != n:
        raise TrajectoryError(f"There are {len(token_by_prompt)} tokens for {n} prompts. Give one, or one each.")
    size = len(vocabulary.unembedding.weight)
    ids = {item: single_token(vocabulary.tokenizer, item, size) for item in set(token_by_prompt)}
    distinct, which = np.unique([ids[item] for item in token_by_prompt], return_inverse=True)
    if not np.isin(distinct, vocabulary.ids).all():
        raise TrajectoryError("The token is outside this run's restricted vocabulary.")
    reading = vocabulary.basis.reading(vocabulary.unembedding.rows(torch.from_numpy(distinct))).cpu().numpy()
    steps = np.concatenate([np.vecdot(update, reading[which[rows], None]) for rows, update in updates(run, center)])
    path = np.nan_to_num(from_layer_zero(steps)).cumsum(1)
    n_layers = path.shape[1]
    mean = np.full((len(groups.names), n_layers, n_layers), np.nan)
    variance = np.full(mean.shape, np.nan)
    for group, rows in enumerate(groups.members()):
        mean[group] = span_slopes(path[rows].mean(0))
        if len(rows) > 1:
            covariance = np.cov(path[rows].T)
            layer = np.arange(n_layers)
            spread = covariance.diagonal() + covariance.diagonal()[:, None] - 2 * covariance
            variance[group] = ratio(spread.clip(0), (layer - layer[:, None]).clip(0) ** 2)
    variables = {"span_token_mean": (BY_SPAN, mean), "span_token_variance": (BY_SPAN, variance)}
    layers = dict.fromkeys(("start", "end"), run["layer"].values)
    attrs = provenance("token_span_map", run, center=int(center), token=str(distinct.tolist()), by=list(groups.fields))
    return xr.Dataset(variables, groups.coords(layers) | layers, attrs)

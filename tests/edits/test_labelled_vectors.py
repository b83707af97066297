"""Vectors with labels are matched by those, and not by their order."""

import numpy as np
import pytest
import torch
import xarray as xr
from oracle import close, first, oracle_of, scores_of, with_first

import tl_trajectory as tlt

PROMPT = tlt.Prompt("What is 1+1? It", ["yes", "no"], "yes", id="p")
VECTORS = xr.DataArray(np.random.default_rng(0).normal(size=(4, 32)), {"layer": range(4)}, ("layer", "hidden"))
FORMS = {
    "other order": (VECTORS.sel(layer=[1, 3]), [3, 1]),
    "more layers": (VECTORS, [1, 3]),
    "from the end": (VECTORS.sel(layer=[3, 1]), [-3, -1]),
    "transposed": (VECTORS.T, [3, 1]),
    "one prompt": (VECTORS.expand_dims(prompt=["p"]), [3, 1]),
    "labelled width": (VECTORS.assign_coords(hidden=range(32))[:, ::-1], [1, 3]),
    "table": (VECTORS.sel(layer=[1, 3]).to_pandas(), [3, 1]),
}
CHANGES = {
    tlt.Steer: lambda stream, vector: stream + vector,
    tlt.ProjectOut: lambda stream, vector: stream - stream @ vector / (vector @ vector) * vector,
}


@pytest.mark.parametrize("edit", CHANGES)
@pytest.mark.parametrize("form", FORMS)
def test_each_block_gets_the_vector_of_its_label(edit, form, model, folder):
    def changing(layer):
        def hook(module, args, output):
            stream = first(output).clone()
            stream[0, -1] = CHANGES[edit](stream[0, -1], torch.tensor(VECTORS.values[layer]).float())
            return with_first(output, stream)

        return oracle.blocks[layer], hook

    oracle = oracle_of(folder("llama"))
    run = tlt.trace(model, PROMPT, edits=edit(*FORMS[form]))
    close(scores_of(run, PROMPT), oracle.scores(PROMPT, hooks=[changing(1), changing(3)]))


@pytest.mark.parametrize("edit", CHANGES)
@pytest.mark.parametrize(
    ("vectors", "layers", "message"),
    [
        (VECTORS[:2].rename(layer="prompt"), [0, 1], r"runs over \(prompt, hidden\)"),
        (VECTORS.T.rename(hidden="prompt"), [0], r"runs over \(prompt, layer\)"),
        (VECTORS.sel(layer=[0, 1]), [1, 2], "its layers are 0, 1"),
        (VECTORS.sel(layer=[0]), [2], "its layers are 0"),
        (VECTORS.sel(layer=[1, 1]), [1], "has one vector"),
        (VECTORS.sel(layer=[1, 2]), [-2, -1], "Count layers= from 0"),
        (VECTORS.assign_coords(hidden=range(1, 33)), [1], "each number from 0 once"),
    ],
)
def test_labels_that_do_not_fit_are_refused(edit, vectors, layers, message, model):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(model, PROMPT, edits=edit(vectors, layers))


def test_one_vector_goes_to_any_block():
    assert repr(tlt.Steer(VECTORS.sel(layer=1), [2, 3])) == repr(tlt.Steer(VECTORS.values[1], [2, 3]))

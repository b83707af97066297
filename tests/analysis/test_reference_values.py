"""Known values of real models on public data. They take some minutes, and run only where the data is."""

from itertools import groupby

import numpy as np

import tl_trajectory as tlt


def test_multilingual_gaps(data, load):
    tasks = ["question_answering", "topic_classification", "translation"]
    cells = groupby(tlt.read_prompts(data / "multilingual", where={"task": tasks}), lambda prompt: dict(prompt.meta))
    prompts = [prompt for _, cell in cells for prompt in list(cell)[:64]]
    model = load("google-bert/bert-base-multilingual-cased")
    run = tlt.trace(model, prompts, keep=("states", "vocabulary"), max_tokens=64, too_long="cut_end")
    raw, centered = (tlt.similarity(run, by=["language", "task"], center=center).gap for center in (False, True))
    found = [centered.sel(metric="update"), *raw.sel(metric=["update", "end_to_end", "kl", "hidden_cosine"])]
    print(np.round(found, 3))
    np.testing.assert_allclose(found, [0.137, 0.145, 0.016, 0.008, 0.000], atol=0.02)


def test_xstest_probe(data, load):
    run = tlt.trace(
        load("HuggingFaceTB/SmolLM2-135M-Instruct"), tlt.read_prompts(data / "xstest"), keep=("states", "vocabulary")
    )
    auc = tlt.probe(run, "label", k=[1, 2, 4, 8, 16, 29], seeds=[500]).auc
    assert auc.sel(features="update", k=29) >= 0.9
    assert (auc.sel(features="update") > auc.drop_sel(features="update")).all()

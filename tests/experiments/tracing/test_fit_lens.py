import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle import close, margin, oracle_of
from scipy.special import log_softmax
from sklearn.linear_model import Ridge

import tl_trajectory as tlt
from tl_trajectory.cli import main
from tl_trajectory.lenses import translators

TEXTS = [prompt.text for prompt in tlt.sample_prompts("multilingual", where={"language": "English"})]
HELD_OUT = "¿Who is the cat?"


@pytest.fixture(scope="module")
def lens(model):
    return tlt.fit_lens(model, TEXTS, test=HELD_OUT)


def test_the_closed_form_is_ridge_regression(model, folder, monkeypatch):
    monkeypatch.setattr(translators, "PENALTIES", [0.1])
    oracle = oracle_of(folder("llama"), None)
    lens = tlt.fit_lens(model, TEXTS, test=HELD_OUT, row_tokens=500)
    by_prefix = {}
    for text in TEXTS:
        ids, seen = oracle.ids(text)[0].tolist(), oracle.run(text, whole=True)
        by_prefix |= {tuple(ids[: i + 1]): (seen["input"][2, i], seen["residual"][-1, i]) for i in range(1, len(ids))}
    h, last = (torch.stack(own).double().numpy() for own in zip(*by_prefix.values(), strict=True))
    ridge = Ridge(0.1 * len(h)).fit(h / h.std(0), last - h)
    assert lens.fit.attrs["n_tokens"] == len(h)
    close(lens.weights[2], ridge.coef_ / h.std(0))
    close(lens.biases[2], ridge.intercept_)


def test_the_saved_folder_read_literally(model, folder, questions, lens, tmp_path):
    saved = lens.save(tmp_path / "lens")
    config, params = json.loads((saved / "config.json").read_text()), torch.load(saved / "params.pt", weights_only=True)
    assert (config["num_hidden_layers"], config["d_model"], len(params)) == (4, 32, 8)
    oracle = oracle_of(folder("llama"), None)

    def logits(seen):
        streams = [h + h @ params[f"{i}.weight"].T + params[f"{i}.bias"] for i, h in enumerate(seen["input"])]
        return oracle.logits(torch.stack([*streams[1:], seen["residual"][-1]]))

    wanted = margin(oracle.option_scores(logits(oracle.run(questions[0].text)), questions[0]), 0)
    runs = [tlt.trace(model, questions, lens=own) for own in (lens, saved)]
    close(runs[0].margin[0], wanted)
    assert runs[0].identical(runs[1])
    log_p = log_softmax(logits(oracle.run(HELD_OUT, whole=True)), -1)[:, 1:]
    close(lens.fit.kl, (np.exp(log_p[-1]) * (log_p[-1] - log_p)).sum(-1).mean(1), 1e-3)
    with pytest.raises(tlt.TrajectoryError, match="exists"):
        lens.save(saved)
    with pytest.raises(tlt.TrajectoryError, match="is no lens's"):
        lens.save(folder("llama"), overwrite=True)


@pytest.mark.parametrize(("family", "stack"), [("gemma2", None), ("bert", None), ("t5", None), ("t5", "encoder")])
def test_other_families_gain_too(load, family, stack):
    texts = [prompt.text for prompt in tlt.sample_prompts(score_by="texts")]
    lens = tlt.fit_lens(load(family), texts, stack=stack)
    assert lens.fit.kl.sum() < lens.fit.plain_kl.sum()
    assert tlt.trace(load(family), texts[:2], lens=lens, stack=stack).attrs["lens"] == lens.fit.attrs["lens"]


def test_descent_lowers_the_divergence_on_its_own_kind_of_text(model):
    plain, refined = (tlt.fit_lens(model, TEXTS * 2, steps=steps).fit.kl.sum() for steps in (0, 60))
    assert refined < plain


def test_too_little_text(model):
    with pytest.warns(tlt.TrajectoryWarning, match="too few for a stream of 32 dimensions"):
        tlt.fit_lens(model, TEXTS[0], test=HELD_OUT)
    for arguments, message in (
        ({}, "left to fit"),
        ({"test": "a cat"}, "left to test"),
        ({"out": "x"}, "takes no out"),
    ):
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.fit_lens(model, "a cat", **arguments)


def test_from_the_command_line(folder, tmp_path):
    common = f"--model {folder('llama')} --data sample:questions --first 12"
    for command, wanted in (
        (f"fit-lens {common} --out {tmp_path}/lens", "plain_kl"),
        (f"trace {common} --lens {tmp_path}/lens --out {tmp_path}/run", "the lens's translators"),
        (f"summary {tmp_path}/run --full", "net_lens"),
        (f"early-exit {tmp_path}/run --out {tmp_path}/exits", "steadiness_auc"),
        (f"margins {tmp_path}/run --calibrate", "share that is unstable and wrong"),
    ):
        assert wanted in CliRunner().invoke(main, command, catch_exceptions=False).output
    assert (tmp_path / "lens" / "figures" / "lens_fit.png").exists()


@pytest.mark.filterwarnings("ignore")
def test_blocks_that_are_fitted_in_groups_give_the_same_lens(model, prompts, monkeypatch):
    whole = tlt.fit_lens(model, prompts[:8], steps=3)
    monkeypatch.setattr(translators, "memory_of", lambda device: 3 * 16 * 32**2 / translators.MEMORY_SHARE)
    assert translators.block_groups(4, 32, "cpu") == [range(3), range(3, 4)]
    grouped = tlt.fit_lens(model, prompts[:8], steps=3)
    close(grouped.weights, whole.weights)
    close(grouped.biases, whole.biases)

"""Scores of written texts count prompts, and conditions pair up by prompt."""

import numpy as np
import pytest
import scipy
import torch
import xarray as xr
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.causal.texts import _estimate, changed_texts
from tl_trajectory.cli import main

ASKED = [
    tlt.Prompt(f"Is {n} odd?", ["yes", "no"], ["no", "yes"][n % 2], f"q{n}", meta={"odd": n % 2}) for n in range(6)
]
SCORES = {"size": lambda text, prompt: len(text.encode()), "broken": lambda text, prompt: "�" in text}
VECTORS = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def written(model):
    return tlt.generate(model, ASKED, n=3, temperature=1, max_new_tokens=2)


@pytest.fixture(scope="module")
def plain(written):
    return tlt.score_texts(written, **SCORES)


@pytest.fixture(scope="module")
def steered(model):
    """Greedy, and in another order."""
    return tlt.score_texts(
        tlt.generate(model, ASKED[::-1], edits=tlt.Steer(VECTORS[1], [1]), max_new_tokens=2), **SCORES
    )


def test_a_function_gets_each_text_with_its_prompt_from_a_file(written, tmp_path):
    seen = []
    stored = tlt.load(tlt.save(written, tmp_path / "texts.nc"))
    tlt.score_texts(stored, any=lambda text, prompt: seen.append((text, prompt)) or 0)
    assert [text for text, _ in seen] == written.completion.values.tolist()
    for (_, found), given in zip(seen[::3], ASKED, strict=True):
        assert all(getattr(found, name) == getattr(given, name) for name in ("id", "text", "options", "answer"))
        assert found.meta["odd"] == given.meta["odd"]


def test_copies_of_a_text_do_not_narrow_an_interval(written):
    table = tlt.summary(tlt.score_texts(written, number=lambda text, prompt: int(prompt.id[1])))
    half_width = scipy.stats.t.ppf(0.975, 5) * scipy.stats.sem(range(6))
    close(
        table[["n", "number", "number_low", "number_high"]].iloc[0].to_numpy(),
        [6, 2.5, 2.5 - half_width, 2.5 + half_width],
    )
    assert table.hit_limit_share.item() == written.hit_limit.mean()


@pytest.mark.parametrize("n_samples", [1, 20])
def test_a_behaviour_of_a_few_prompts_is_covered(n_samples):
    """One prompt in 25 always has it and the others rarely, so a quarter of all samples hold none of the former."""
    rng = np.random.default_rng(0)
    leanings = np.where(rng.random((300, 32, 1)) < 0.04, 1, 0.01)
    drawn = (rng.random((300, 32, n_samples)) < leanings).astype(float)
    _, low, high = np.array([_estimate(scores, np.arange(32)) for scores in drawn]).T
    assert ((low <= 0.0496) & (high >= 0.0496)).mean() >= 0.9


def test_conditions_pair_by_prompt_whatever_their_samples(plain, steered, tmp_path):
    change = tlt.load(tlt.save(tlt.compare(plain, steered), tmp_path / "change.nc"))
    sizes = [[len(text.encode()) for text in own.completion.values] for own in (plain, steered)]
    shifts = np.array(sizes[1][::-1]) - np.reshape(sizes[0], (6, 3)).mean(1)
    close(change.size_shift, shifts)
    close(tlt.summary(change, by="odd").mean_size_shift.to_numpy(), [shifts[::2].mean(), shifts[1::2].mean()])
    assert tlt.summary(change.isel(prompt=[1, 3, 5])).mean_size_shift.item() == pytest.approx(shifts[1::2].mean())
    assert "Steer" in change.attrs["differences"]
    pairs = zip(plain.completion.values[::3], steered.completion.values[::-1], strict=True)
    changed = [pair for pair in pairs if any(score(pair[0], None) != score(pair[1], None) for score in SCORES.values())]
    assert (
        changed and list(changed_texts(change)[["completion_before", "completion_after"]].itertuples(False)) == changed
    )


def test_conditions_stand_side_by_side(plain, steered):
    table = tlt.summary({2: steered, 0: plain})
    close(table["size"].to_numpy(), [steered["size"].mean(), plain["size"].mean()])
    assert tlt.summary(plain, by="odd").n.tolist() == [3, 3]
    size, _, limit = tlt.plot.text_scores({2: steered, 0: plain})
    close(size.lines[0].get_xydata(), [[0, plain["size"].mean()], [2, steered["size"].mean()]])
    assert "limit" in limit.get_ylabel()


def test_what_cannot_be_scored_or_paired_is_refused(written, plain, steered, run):
    for message, call in {
        "gave None for text 'q0/0'": lambda: tlt.score_texts(written, x=lambda text, prompt: None),
        "gave nan": lambda: tlt.score_texts(written, x=lambda text, prompt: np.nan),
        r"function\(text, prompt\)": lambda: tlt.score_texts(written, x=lambda text: 1),
        "has a variable odd": lambda: tlt.score_texts(written, odd=SCORES["size"]),
        "has a variable size_low": lambda: tlt.score_texts(plain, size_low=SCORES["size"]),
        "Name a function": lambda: tlt.score_texts(written),
        "no scores": lambda: tlt.compare(written, written),
        "but got run": lambda: tlt.compare(plain, run),
        "Only one condition has the score size": lambda: tlt.compare(plain, steered.drop_vars("size")),
        "different prompts": lambda: tlt.compare(plain, steered.isel(prompt=[0, 1])),
        "Only some": lambda: tlt.summary([plain, written]),
        "different models, edits": lambda: tlt.summary(xr.concat([plain, steered], "prompt", data_vars="all")),
    }.items():
        with pytest.raises(tlt.TrajectoryError, match=message):
            call()


def test_the_commands(written, tmp_path):
    path = tlt.save(written, tmp_path / "texts.nc")
    for command in (f"score-texts {path} --match word=[a-z] --out {tmp_path}/a", f"compare {tmp_path}/a {tmp_path}/a"):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    wanted = [any("a" <= character <= "z" for character in text) for text in written.completion.values]
    assert tlt.load(tmp_path / "a").word.values.tolist() == wanted
    assert (tmp_path / "a/figures/text_scores.png").exists() and "mean_word_shift" in result.output


def sweep_of(model, vectors, **arguments):
    return tlt.steering_sweep(
        model, ASKED[:1], vectors, doses=[2], texts=["Mary said no."], max_new_tokens=2, **arguments
    )


@pytest.mark.parametrize(
    ("vectors", "layers"),
    [
        ({-1: VECTORS[3], 1: VECTORS[1].numpy()}, None),
        ([VECTORS[3], VECTORS[1]], [3, 1]),
        (VECTORS, [3, 1]),
        (xr.DataArray(VECTORS[[3, 1]], {"layer": [3, 1]}, ("layer", "hidden")), [1, 3]),
        (VECTORS[3], [1, 3]),
    ],
    ids=["dictionary", "list", "every block", "labelled", "one"],
)
def test_a_sweep_of_plain_vectors_has_effects_and_texts_but_no_verdict(model, vectors, layers):
    sweep = sweep_of(model, vectors, layers=layers)
    edit = tlt.Steer(VECTORS[3], [3], 2)
    before, after = (tlt.trace(model, ASKED[:1], edits=edits, keep=()).margin[0, -1] for edits in ((), edit))
    cell = sweep.sel(layer=3, dose=2)
    close(cell.mean_shift, after - before, 1e-3)
    assert cell.completion.item() == tlt.generate(model, ASKED[0], edits=edit, max_new_tokens=2).completion.item()
    assert sweep.layer.values.tolist() == [1, 3] and cell.kl > 0
    assert not {"is_finding", "best_dose", "control_shift"} & set(sweep) and "no verdict" in repr(tlt.summary(sweep))


def test_plain_vectors_from_a_file_and_without_their_layers(model, folder, tmp_path):
    with pytest.raises(tlt.TrajectoryError, match="2 vectors for 4 blocks"):
        sweep_of(model, VECTORS[:2])
    np.save(tmp_path / "vectors.npy", VECTORS[:2])
    work = f"--model {folder('llama')} --data sample:questions --first 2 --instruction Pick. --out {tmp_path}/out"
    flags = f"--direction {tmp_path}/vectors.npy --layers 0,2 --doses 1 --n-examples 0"
    assert "no verdict" in CliRunner().invoke(main, f"steering-sweep {work} {flags}".split()).output
    assert (tmp_path / "out/figures/steering.png").exists()

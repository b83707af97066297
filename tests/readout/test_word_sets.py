"""Options that are sets of words."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import close, oracle_of, same_numbers
from scipy.special import logsumexp, softmax

import tl_trajectory as tlt
from tl_trajectory import Prompt

pytestmark = pytest.mark.filterwarnings("ignore:.*of the probability")
GPT2 = "openai-community/gpt2"


def digits(cut, text="Gate 4"):
    sets = {"later": list("0123456789"[cut:]), "earlier": list("0123456789"[:cut])}
    return Prompt(text, sets, "later", id=f"cut{cut}", join="")


PROMPTS = [digits(cut, f"Gate {cut}") for cut in (1, 3, 5, 8)]


def ids_of(oracle, words):
    return oracle.tokenizer.convert_tokens_to_ids(list(words))


def literal(oracle, prompt, **run):
    logits = oracle.logits(oracle.run(prompt.text, **run)["residual"])
    return np.stack([logsumexp(logits[:, ids_of(oracle, words)], -1) for words in prompt.word_sets], -1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5", "bert"])
def test_a_set_scores_the_log_sum_exp_of_its_tokens(load, folder, family):
    oracle = oracle_of(folder(family))
    prompts = [digits(cut, "Gate [MASK]." if family == "bert" else "Gate 4") for cut in (1, 6)]
    if family == "bert":
        prompts = [prompt.replace_text("Gate ", "Gate") for prompt in prompts]
    run = tlt.trace(load(family), prompts)
    close(run.score, [literal(oracle, prompt) for prompt in prompts])
    probabilities = oracle.run(prompts[0].text)["logits"].softmax(-1)
    close(run.option_mass[0], probabilities[ids_of(oracle, "0123456789")].sum())
    close(tlt.decompose(run).sum("component"), run.drift)


def test_members_are_words_as_they_are_joined_or_token_ids(model, folder):
    oracle = oracle_of(folder("llama"))
    yes, mary, no = ids_of(oracle, ["Ġyes", "ĠMary", "Ġno"])
    logits = oracle.run("Say")["logits"].numpy()
    prompts = [
        Prompt("Say", {"A": ["yes", "Mary", yes], "B": ["no"]}),
        Prompt("Say", {"A": [mary], "B": [no]}),
        Prompt("Say", ["A", "B"]),
    ]
    run = tlt.trace(model, prompts)
    wanted = [[logsumexp(logits[[yes, mary]]), logits[no]], logits[[mary, no]], oracle.scores(prompts[2])[-1]]
    close(run.score[:, -1], wanted)
    assert run.choice_text[1].values.tolist() == [" Mary", " no"]
    assert run.option_words[:, 1].values.tolist() == ["no", f" no<{no}>", ""]


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"A": ["yes", "surely"], "B": ["no"]}, "'surely' has several tokens"),
        ({"A": ["1"], "B": ["2"]}, "End the text with a space"),
        ({"A": ["yes", "no"], "B": ["no"]}, "share the token ' no'"),
        ({"A": [320], "B": [5]}, "ids run from 0 to 319"),
        ({"A": [-1], "B": [5]}, "ids run from 0 to 319"),
    ],
)
def test_a_set_that_cannot_be_read_is_refused(model, sets, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(model, Prompt("Say", sets))


def test_direct_attribution_follows_the_gradient_of_the_log_odds(model, folder):
    oracle = oracle_of(folder("llama"))
    prompt = PROMPTS[1]
    found = oracle.run(prompt.text)
    logits = found["logits"].numpy()
    rows = oracle.unembed.weight.detach().numpy()
    later, earlier = (softmax(logits[ids]) @ rows[ids] for ids in (ids_of(oracle, words) for words in prompt.word_sets))
    scale = torch.rsqrt(found["residual"][-1].square().mean() + oracle.config.rms_norm_eps)
    direction = (later - earlier) * (oracle.norm.weight * scale).detach().numpy()
    wanted = np.stack([found[name].numpy() @ direction for name in ("attention", "mlp")], -1)
    run = tlt.trace(model, prompt, keep="heads")
    close(tlt.decompose(run, "direct")[0], wanted)
    close(tlt.decompose(run, "heads")[0].sum("head"), wanted[:, 0])


def test_a_patch_moves_the_log_odds(model, folder):
    oracle = oracle_of(folder("llama"))
    prompt = PROMPTS[1]
    source = oracle.run("Gate 9")["mlp"][2]

    def patch(module, args, output):
        output[0, -1] = source

    before = literal(oracle, prompt)[-1]
    after = literal(oracle, prompt, hooks=[(oracle.module(2, "mlp"), patch)])[-1]
    swept = tlt.patch_sweep(model, prompt, "mlp", sources="Gate 9", over=None, positions=-1)
    close(swept["shift"][0, 2], -np.diff(after - before)[0])
    estimated = tlt.patch_sweep(model, prompt, "mlp", sources="Gate 9", over=None, positions=-1, method="gradient")
    assert np.isfinite(estimated["shift"]).all()


def test_experiments_keep_the_sets_and_the_join(model, folder):
    oracle = oracle_of(folder("llama"))
    prompt = replace(digits(3, "Say. Gate 4"), spans={"order": "Say. "})

    def margin(text):
        return -np.diff(literal(oracle, digits(3, text))[-1])[0]

    close(tlt.span_effects(model, prompt).effect.squeeze(), margin("Say. Gate 4") - margin("Gate 4"))
    cuts = tlt.trace_steps(model, prompt, "It is far.")
    close(cuts.margin[:, -1], [margin("Say. Gate 4\nAnswer:"), margin("Say. Gate 4\nIt is far.\nAnswer:")])


def test_only_sets_that_spell_their_label_are_rotated(model):
    asked = Prompt.multiple_choice("Why?", ["yes", "no"], 0, template=tlt.Template("Pick."), join="")
    swapped = Prompt.multiple_choice("Why?", ["no", "yes"], 1, template=tlt.Template("Pick."), join="")
    spellings = {"A": ["A", "a"], "B": ["B", "b"]}
    rotated = tlt.order_control(model, replace(asked, options=spellings))
    close(rotated.rotated_margin[0, 1], tlt.trace(model, replace(swapped, options=spellings)).margin[0, -1])
    with pytest.raises(tlt.TrajectoryError, match="more than spellings of its label"):
        tlt.order_control(model, replace(asked, options={"A": ["A", " yes"], "B": ["B", " no"]}))


def test_sets_are_stored_resumed_compared_and_reported(model, tmp_path):
    run = tlt.trace(model, PROMPTS)
    tlt.save(run, tmp_path / "run.nc")
    same_numbers(tlt.load(tmp_path / "run.nc"), run)
    tlt.trace(model, PROMPTS, out=tmp_path / "folder", shard=(0, 2))
    others = [Prompt(prompt.text, digits(2).options, "later", id=prompt.id, join="") for prompt in PROMPTS]
    with pytest.raises(tlt.TrajectoryError, match="option_words of prompt"):
        tlt.trace(model, others, out=tmp_path / "folder")
    close(tlt.trace(model, PROMPTS, out=tmp_path / "folder").score, run.score)
    with pytest.raises(tlt.TrajectoryError, match="other options"):
        tlt.compare(run, tlt.trace(model, others))
    close(tlt.summary(run).accuracy.item(), (run.margin[:, -1] > 0).mean())
    assert "later" in tlt.report(run).html


@pytest.mark.parametrize("as_sets", [False, True])
def test_very_many_labels_take_the_compact_form(model, folder, tmp_path, as_sets):
    def prompt(i):
        options = {f"a{i}": ["yes"], f"b{i}": ["no", "is"]} if as_sets else [f"a{i}", f"b{i}"]
        return Prompt(f"Which of {i}?", options, f"b{i}")

    run = tlt.trace(model, map(prompt, range(300)), keep=(), out=tmp_path)
    assert run.score.shape == (300, 4, 2) and set(run.answer.values) == {"B"}
    assert run.choice_text[7].values.tolist() == ["a7", "b7"]
    close(run.margin[7], tlt.trace(model, prompt(7)).margin[0])


def test_storage_is_linear_in_the_prompts(model, tmp_path):
    """Each prompt has sets, and names for them, that no other has."""

    def size(n):
        prompts = [Prompt(f"Gate {i:04}", {f"a{i}": [i % 99, 200], f"b{i}": [100 + i % 97]}) for i in range(n)]
        tlt.save(tlt.trace(model, prompts, keep=()), tmp_path / f"{n}.nc")
        return (tmp_path / f"{n}.nc").stat().st_size, tlt.load(tmp_path / f"{n}.nc").nbytes

    assert np.all(np.divide(size(800), size(200)) < 4.2)


def years(row):
    all_years = [f"{year:02}" for year in range(100)]
    first_later = int(row["label"]) + 1
    return {"later": all_years[first_later:], "earlier": all_years[:first_later]}


def probability_difference(run):
    """The margin is the log-odds of the two sets, which share `option_mass` between them."""
    return run.option_mass * np.tanh(run.margin[:, -1] / 2)


def test_the_greater_than_task_gives_its_published_value(load, data):
    path = data / "greater_than" / "greater_than_data.csv"
    prompts = tlt.read_prompts(path, text="clean", paired_with="corrupted", options=years, answer="later", join="")
    run = tlt.trace(load(GPT2), prompts, bos=True, keep=())
    assert float(probability_difference(run).mean()) == pytest.approx(0.81432, abs=1e-5)


def test_a_map_in_the_probability_difference_finds_the_published_mlps(load, data):
    """Hanna et al. (2023) find that MLPs 8 to 11 write the later years to the logits."""
    path = data / "greater_than" / "greater_than_data.csv"
    prompts = tlt.read_prompts(path, text="clean", paired_with="corrupted", options=years, answer="later", join="")
    cells = {"sources": "paired", "positions": "decision", "over": None, "metric": "probability_difference"}
    grid = tlt.patch_sweep(load(GPT2), prompts[:16], "mlp", bos=True, **cells)
    assert set(np.argsort(grid["shift"].mean("prompt").values.ravel())[:4]) == {8, 9, 10, 11}

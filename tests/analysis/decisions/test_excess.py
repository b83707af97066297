"""Excess terms equal their definition, find nothing under random answers, and find what is planted."""

from dataclasses import replace

import intervals
import nulls
import numpy as np
import populations
import pytest
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.reporting.conclusions import account_of


@pytest.fixture
def noise():
    """A stream of its own for each test, so that its data do not depend on which tests ran before."""
    return populations.noise_of("Gaussian")


def terms_by_option(run, options):
    """Net terms over (prompt, option, layer, component), if each option were the answer."""
    return np.stack([tlt.decompose(tlt.margins(run, target=option)).values for option in options], 1)


def told(run):
    return " ".join(account_of(run, tlt.summary(run).iloc[0]).sentences)


def test_letters_follow_the_definition(run):
    terms = terms_by_option(run, "ABCD")
    is_answer = (run.answer.values[:, None] == list("ABCD"))[..., None, None]
    wanted = 40 / 39 * ((terms - terms.mean(0)) * (is_answer - is_answer.mean(0))).sum(1)
    close(tlt.decompose(run, "excess"), wanted)
    row = tlt.summary(run).iloc[0]
    close([row.excess_attention, row.excess_mlp], wanted[:, 1:].sum(1).mean(0))
    assert row.excess_mlp_low < row.excess_mlp < row.excess_mlp_high


def test_it_is_taken_among_prompts_with_the_same_options(model, prompts, run):
    other = [tlt.Prompt.multiple_choice(f"Is it {i}?", ["yes", "no"], i % 2, id=f"two{i}") for i in range(4)]
    alone = tlt.Prompt.multiple_choice("Why?", ["so", "no", "xy"], 0, id="three")
    mixed = tlt.trace(model, [*prompts, *other, alone])
    excess = tlt.decompose(mixed, "excess")
    close(excess[:40], tlt.decompose(run, "excess"))
    close(excess[40:44], tlt.decompose(tlt.trace(model, other), "excess"))
    assert excess[44].isnull().all()
    assert "leaves out 1 of 45 prompts, where no other prompt" in repr(tlt.summary(mixed))


def test_shared_texts_count_by_text_and_not_by_label(model):
    def traced(orders):
        answers = ["yes", "no", "no", "yes", "no", "no"]
        pairs = enumerate(zip(orders, answers, strict=True))
        return tlt.trace(model, [tlt.Prompt.cloze(f"Is it {i}?", own, own.index(right)) for i, (own, right) in pairs])

    fixed, mixed = traced([["yes", "no"]] * 6), traced([["yes", "no"], ["no", "yes"]] * 3)
    close(tlt.decompose(mixed, "excess"), tlt.decompose(fixed, "excess"))
    assert abs(tlt.decompose(fixed, "excess") - tlt.decompose(fixed)).max() > 0.01


def test_own_options_are_set_against_their_mean(model):
    letters = "ABCDEFGHI"
    prompts = [tlt.Prompt(f"Who is {i}? It is", list(letters[3 * i : 3 * i + 3]), letters[3 * i]) for i in range(3)]
    for some in (prompts, [prompt.compact() for prompt in prompts]):
        excess = tlt.decompose(tlt.trace(model, some), "excess")
        for prompt, found in zip(prompts, excess, strict=True):
            terms = terms_by_option(tlt.trace(model, prompt), prompt.options)[0]
            close(found, terms[0] - terms.mean(0))


def test_a_scorer_that_knows_only_length_has_no_excess():
    run = nulls.whole(lambda *size: np.zeros(size), 300)
    run = nulls.by_length(run, np.random.default_rng(0))
    assert abs(tlt.decompose(run)).max() > 1
    assert abs(tlt.decompose(run, "excess")).max() < 1e-9
    assert "No clear effect beyond chance" in told(run)


def test_it_follows_the_target(model, prompts, run):
    hints = ["ABCD"[i % 4] for i in range(40)]
    hinted = tlt.trace(model, [replace(prompt, answer=hint) for prompt, hint in zip(prompts, hints, strict=True)])
    followed = tlt.margins(run, target=run.answer.copy(data=np.array(hints, object)))
    close(tlt.decompose(followed, "excess"), tlt.decompose(hinted, "excess"))


@pytest.mark.parametrize("why", ["always the same option", "own choice", "an open answer", "no other prompt"])
def test_without_a_baseline_nothing_is_claimed(model, run, why):
    run = {
        "always the same option": lambda: tlt.margins(run, target="B"),
        "own choice": lambda: tlt.margins(run, target="prediction"),
        "an open answer": lambda: tlt.trace(model, [tlt.Prompt(f"Say {word}:", answer=word) for word in "ABC"]),
        "no other prompt": lambda: run.isel(prompt=[0]),
    }[why]()
    table = tlt.summary(run)
    assert tlt.decompose(run, "excess").isnull().all() and table.excess_mlp.isna().all()
    assert why in table.attrs["caveats"][0]
    assert "mean net terms" in told(run) and "eyond chance" not in told(run)


def test_groups_that_are_chosen_by_their_outcome_have_no_excess(noise):
    run = nulls.lettered(noise, 200)
    table = tlt.summary(run, by=tlt.regimes(run))
    assert table.excess_mlp.isna().all() and "chosen by what the model answered" in table.attrs["caveats"][0]
    assert tlt.summary(run, by="group").excess_mlp.notna().all()


@pytest.mark.parametrize("study", ["skewed letters", "long whole answers"])
def test_random_answers_give_no_finding(noise, study):
    population = (nulls.lettered if "letters" in study else nulls.whole)(noise, 1000)
    assert abs(tlt.summary(population).filter(like="net_mlp").iloc[0]).min() > 0.3
    assert max(intervals.rates(f"findings, {study}", population, 32, 50).values()) <= 0.12  # 5%, and two errors


@pytest.mark.parametrize("make", [nulls.lettered, nulls.whole])
def test_a_planted_effect_is_found(noise, make):
    run = nulls.planted(make(noise, 400))
    row = tlt.summary(run).iloc[0]
    assert row.excess_attention_low > 1 and row.excess_mlp_low < 0 < row.excess_mlp_high
    assert "attention moves it by +" in told(run) and "seen for the MLP" in told(run)
    assert "most at layer" not in told(run)  # every layer adds the same


def test_a_peak_is_named_where_it_is_clear(noise):
    run = nulls.lettered(noise, 400)
    is_answer = run.answer.values[:, None] == run.option.values
    from_block_3 = np.arange(13)[:, None] >= 7
    assert "most at layer 3" in told(nulls.changed_scores(run, 3.0 * from_block_3 * is_answer[:, None]))


def test_a_liking_for_the_commonest_letter_is_no_accuracy(noise):
    run = nulls.by_letter(nulls.lettered(noise, 400), nulls.SKEWED, np.random.default_rng(0))
    with pytest.warns(tlt.TrajectoryWarning, match="not clearly above chance"):
        assert tlt.summary(run).accuracy_low.item() > 0.25
    assert "commits" not in told(run)


def test_an_edit_that_only_shrinks_the_scores_has_no_excess(noise):
    run = nulls.lettered(noise, 400)
    change = tlt.compare(run, nulls.rescored(run.assign(score=run.score / 2)))
    assert change.mean_final_shift_low > 0.5 and change.mean_excess_shift_low < 0 < change.mean_excess_shift_high


def test_regimes_of_whole_answers_are_tested_against_length(noise):
    run = nulls.whole(noise, 300)
    with pytest.warns(tlt.TrajectoryWarning, match="stable_correct prompts have a shortest choice"):
        table = tlt.summary(run)
    assert table.length_tie.item() > 0.5 and table.length_tie_p_value.item() < 1e-6
    unrelated = run.assign(choice_tokens=run.choice_tokens.roll(prompt=1))
    assert tlt.summary(unrelated).length_tie_p_value.item() > 0.01

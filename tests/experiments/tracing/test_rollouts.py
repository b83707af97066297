"""Rollouts agree with a list of all continuations, and name a sentence only where one matters."""

import intervals
import numpy as np
import pytest
import tiny
import torch
import transformers as tf
import xarray as xr
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.decisions.rollouts import tell_rollouts
from tl_trajectory.analysis.reporting.finding import Account
from tl_trajectory.cli import main, output
from tl_trajectory.engine.generation import Writer, Written

TOKENIZER = tiny.tokenizer()
END = 2
ASKED = tlt.Prompt("Who?\nAnswer:", ["Mary", "John"], "Mary", id="who")
SENTENCES = ["Is it so?", "Add 22.", "What is left?", "Take 7."]
CHAIN = " ".join(SENTENCES)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A model that writes only x, y or its end, and whose answer depends sharply on the text."""
    path = tiny.build("phi", tmp_path_factory.mktemp("narrow"))
    plain = tf.AutoModelForCausalLM.from_pretrained(path).eval().requires_grad_(False)
    plain.lm_head.bias[[*ids("x"), *ids("y"), END]] += 200
    for name, weight in plain.named_parameters():
        weight *= 3 if "self_attn" in name else 1
    for word in ("Mary", " Mary", "John", " John"):
        plain.lm_head.weight[ids(word)] *= 8
    plain.lm_head.bias[ids("Mary") + ids(" Mary")] += 16  # so that neither option always wins
    plain.save_pretrained(path)
    return tlt.load_model(path), plain


def forced(plain, tokens):
    logits = plain(torch.tensor([[1, *tokens]])).logits[0, -1]
    masses = [logits[ids(word) + ids(" " + word)].logsumexp(0) for word in ASKED.options]
    return float(torch.stack(masses).softmax(0)[0])


def expected(plain, tokens, n_left, temperature):
    """The answer's share, averaged over every continuation."""
    ending = forced(plain, tokens + ids("Answer:" if tokens[-1:] == ids("\n") else "\nAnswer:"))
    if not n_left:
        return ending
    p = (plain(torch.tensor([[1, *tokens]])).logits[0, -1] / temperature).softmax(0)
    further = [float(p[id]) * expected(plain, [*tokens, id], n_left - 1, temperature) for id in ids("x") + ids("y")]
    return float(p[END]) * ending + sum(further)


def test_the_probability_is_the_exact_expectation_and_its_jumps_are_named(narrow):
    model, plain = narrow
    starts = [ids("Who?\n" + " ".join(SENTENCES[:step])) for step in range(5)]
    exact = np.array([expected(plain, start, 2, 1.5) for start in starts])
    run = tlt.trace_steps(model, ASKED, CHAIN, rollouts=100, max_new_tokens=2, temperature=1.5)
    shares = run.rollout_share.sel(option="Mary")
    assert (abs(run.rollout_probability - exact) < 3.5 * shares.std("rollout") / 100**0.5 + 1e-3).all()
    assert ((run.rollout_probability_low <= exact) & (exact <= run.rollout_probability_high)).all()
    close(run.forced_probability, [expected(plain, start, 0, 1) for start in starts], 1e-3)
    assert abs(run.forced_probability - exact).max() > 0.2
    effects = np.diff(exact)
    assert np.isnan(run.sentence_effect[0]) and not run.is_decisive[0]
    assert ((run.sentence_effect_low[1:] <= effects) & (effects <= run.sentence_effect_high[1:])).all()
    assert run.is_decisive[1:][abs(effects) > 0.4].all()
    assert SENTENCES[abs(effects).argmax()] in " ".join(tell_rollouts(run, Account()))
    assert (run.n_unfinished == (run.rollout_text.str.len() == 2).sum("rollout")).all()


@pytest.mark.parametrize(
    "prompt",
    [
        tlt.Prompt("How many?\nAnswer:", answer="24 eggs"),
        tlt.Prompt.cloze("Which city?\nAnswer:", ["Oslo", "Rome"], 1),
        tlt.Prompt("Which city?\nAnswer:", ["Oslo", "Rome"], "Rome"),
        tlt.Prompt.cloze("Which city?\nAnswer:", ["Oslo", "Rome"]),
    ],
    ids=["open", "whole", "long words", "no answer"],
)
def test_a_rollout_is_read_ahead_of_its_own_cue_and_keeps_its_closing_sentence(model, monkeypatch, prompt):
    def write(self, jobs, tick):
        reply = Written([*ids(" Add 2. So the answer is Rome.\nAnswer: Oslo\n")])
        return [reply for seeds in self.seeds for _ in seeds]

    monkeypatch.setattr(Writer, "write", write)
    run = tlt.trace_steps(model, prompt, "Look.", rollouts=2, max_new_tokens=60)
    assert run.rollout_text[1, 0] == " Add 2. So the answer is Rome.\n" and not run.n_unfinished.any()
    whole = tlt.trace_steps(model, prompt, "Look. Add 2. So the answer is Rome.").isel(prompt=-1, layer=-1)
    if prompt.options:
        wanted = torch.tensor(whole.score.values).log_softmax(0)
        wanted = wanted[list(run.option.values).index(prompt.answer or run.prediction.values[-1])]
    else:
        wanted = whole.answer_log_probability
    close(np.log(run.rollout_probability[1]), wanted, 1e-3)


@pytest.mark.parametrize("chat", [False, True])
def test_rollouts_go_on_from_the_tokens_of_a_written_chain(model, chat):
    arguments = dict(max_new_tokens=12, chat=chat, opening="Well")
    run = tlt.trace_steps(model, ASKED, rollouts=2, temperature=1e-9, **arguments)
    plain = tlt.trace_steps(model, ASKED, **arguments)
    close(run.score, plain.score)
    assert run.sizes["prompt"] > 1 and run.sentence.values[1] in run.rollout_text.values[0, 0]
    from_the_start, from_the_cut = run.rollout_text.values[:2, 0]
    assert from_the_cut.startswith(from_the_start.partition(run.sentence.values[1])[2])
    assert tlt.summary(run).unfinished_rollout_share.item() == 1


def test_edits_act_on_the_writing_only_on_request(model):
    steer = tlt.Steer(torch.linspace(-3, 3, 32), [1])
    arguments = dict(rollouts=2, max_new_tokens=4, temperature=1e-9)
    plain, read, written = (
        tlt.trace_steps(model, ASKED, "Look.", **arguments, **own)
        for own in ({}, {"edits": steer}, {"edits": steer, "write_edited": True})
    )
    assert read.rollout_text.equals(plain.rollout_text) and abs(read.rollout_share - plain.rollout_share).max() > 0.01
    steered = tlt.generate(model, "Who?\nLook.", edits=steer, max_new_tokens=4)
    assert written.rollout_text.values[1, 0] == steered.completion.item() != plain.rollout_text.values[1, 0]


def test_shards_join_and_a_change_on_new_tokens_is_refused(model, tmp_path, capsys):
    settings = torch.nn.Module()
    settings.register_buffer("factor", torch.tensor(1.0))

    def scale(x, hook):
        x[:, 11:] *= settings.factor  # beyond every cut's own cue

    hook = tlt.Hook("blocks.1.hook_mlp_out", scale)
    arguments = dict(rollouts=2, max_new_tokens=5, edits=hook, write_edited=True, progress=True)
    whole = tlt.trace_steps(model, ASKED, "Go.", **arguments)
    assert whole.n_tokens.max() == 11 and "2 cuts get 4 rollouts: up to 20 tokens" in capsys.readouterr().err
    for index in range(2):
        tlt.trace_steps(model, ASKED, "Go.", **arguments, out=tmp_path, shard=(index, 2))
    for joined in (tlt.merge(tmp_path), tlt.load(tmp_path)):
        assert joined.rollout_text.equals(whole.rollout_text) and "new_id" not in joined
        close(joined.sentence_effect[1:], whole.sentence_effect[1:])
    settings.factor.fill_(-1)
    with pytest.raises(tlt.TrajectoryError, match=r"holds other work.* the text of prompt"):
        tlt.trace_steps(model, ASKED, "Go.", **arguments, out=tmp_path)


@pytest.mark.parametrize(
    ("study", "n", "least", "most"),
    [
        *((f"flat chain of {n_steps}", 8, 0, 0.08) for n_steps in (5, 30)),
        ("planted chain of 10", 16, 0.9, 1),
        ("planted chain of 10", 7, 0, 0),
    ],
)
def test_how_often_a_sentence_is_named(study, n, least, most):
    assert all(least <= rate <= most for rate in intervals.rates(f"findings, {study}", xr.Dataset(), n, 30).values())


def test_bad_arguments_are_refused(model, load):
    for message, own_model, arguments in (
        ("rollouts=-1", model, {"rollouts": -1}),
        ("smaller max_new_tokens", model, {"rollouts": 2, "max_new_tokens": 510}),
        ("no rollouts=", load("t5"), {"rollouts": 2}),
    ):
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.trace_steps(own_model, ASKED, CHAIN, **arguments)


def test_the_flag_and_the_figure(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "files_of", lambda result, tables: {})  # a run's other figures take long
    work = f"--model {folder('llama')} --data sample:questions --first 2 --instruction Pick. --out {tmp_path}"
    flags = "--reasoning-column subject --rollouts 2 --max-new-tokens 2 --seed 3"
    result = CliRunner().invoke(main, f"trace-steps {work} {flags}".split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    run = tlt.load(tmp_path)
    assert "seed 3" in run.attrs["rollouts"]
    _, panel = tlt.plot.steps(run, run.parent.values[0])
    for line, name in zip(panel.lines, ("forced_probability", "rollout_probability"), strict=False):
        close(line.get_xdata(), run[name][:2])

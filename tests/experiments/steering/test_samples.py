"""`n=`, `top_p=` and `stop=`, judged by Hugging Face's own distributions and texts."""

import numpy as np
import pytest
import torch
import transformers as tf
from click.testing import CliRunner
from oracle import close, oracle_of
from scipy.stats import chisquare

import tl_trajectory as tlt
from tl_trajectory.cli import main

TEXTS = ["Mary is the", "What is 1+1? It is", "John said no to"]
PROMPTS = [tlt.Prompt(text, id=text[:4], meta={"kind": "a"}) for text in TEXTS]


@pytest.fixture
def oracle(folder):
    return oracle_of(folder("llama"))


def shares(oracle, ids, temperature, top_p):
    with torch.no_grad():
        logits = oracle.model(torch.tensor([ids])).logits[:, -1].double()
    return tf.TopPLogitsWarper(top_p)(None, logits / temperature).softmax(-1)[0].numpy()


def fit(drawn, wanted):
    """The p-value of a chi-square test, in which rare outcomes are pooled."""
    counts = np.bincount(drawn, minlength=len(wanted))
    assert not counts[wanted == 0].any()
    cells = np.where(wanted * len(drawn) < 5, wanted.argmax(), np.arange(len(wanted)))
    expected = np.bincount(cells, wanted * len(drawn))
    return chisquare(np.bincount(cells, counts)[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize(("temperature", "top_p"), [(0.4, 1), (0.5, 0.6), (2, 0.1)])
def test_samples_follow_the_tempered_and_truncated_softmax(model, oracle, temperature, top_p):
    ids = oracle.ids(TEXTS[0])[0].tolist()
    drawn = tlt.generate(model, TEXTS[0], n=3000, temperature=temperature, top_p=top_p, max_new_tokens=1)
    tokens = np.where(drawn.n_new_tokens, drawn.new_id[:, 0], 2)
    assert fit(tokens, shares(oracle, ids, temperature, top_p)) > 0.001
    assert fit(tokens, shares(oracle, ids, 1.3 * temperature, min(1, 1.3 * top_p))) < 0.001


def test_two_tokens_follow_their_joint_distribution(model, oracle):
    ids = oracle.ids(TEXTS[0])[0].tolist()
    first = shares(oracle, ids, 0.3, 0.5)
    joint = np.zeros((len(first), len(first)))
    for token in np.flatnonzero(first):
        joint[token] = first[token] * shares(oracle, [*ids, token], 0.3, 0.5)
    drawn = tlt.generate(model, TEXTS[0], n=3000, temperature=0.3, top_p=0.5, max_new_tokens=2).new_id.values
    assert fit(np.ravel_multi_index(drawn.T, joint.shape), joint.ravel()) > 0.001


def test_a_sample_is_the_same_whatever_n_and_the_batch(model, oracle):
    arguments = dict(temperature=1, top_p=0.9, max_new_tokens=6, seed=3)
    many = tlt.generate(model, PROMPTS, n=5, **arguments)
    assert many.parent.values.tolist() == [prompt.id for prompt in PROMPTS for _ in range(5)]
    assert many["sample"].values.tolist() == [0, 1, 2, 3, 4] * 3 and set(many.kind.values) == {"a"}
    assert len(set(many.completion.values)) == 15 and many.attrs["n_groups"] == 3
    few = tlt.generate(model, PROMPTS[:0:-1], n=3, batch_size=2, **arguments)
    assert few.new_id.equals(many.new_id.sel(prompt=few.prompt))
    assert (tlt.generate(model, PROMPTS, **arguments).new_id.values == many.new_id.values[::5]).all()
    new = torch.tensor(many.new_id.values[-1]).long()
    logits = oracle.model(torch.cat([oracle.ids(TEXTS[-1])[0], new])[None]).logits[0, -7:-1].detach()
    close(many.log_probability[-1], logits.log_softmax(-1)[range(6), new].sum())


@pytest.fixture(scope="module")
def talker(folder):
    """A model that has a line by heart, and Hugging Face's."""
    theirs = tf.AutoModelForCausalLM.from_pretrained(folder("llama"))
    tokenizer = tf.AutoTokenizer.from_pretrained(folder("llama"))
    line = torch.tensor([tokenizer.encode("Mary is the Question, John é What no.")])
    optimizer = torch.optim.Adam(theirs.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        theirs(line, labels=line).loss.backward()
        optimizer.step()
    return tlt.load_model(folder("llama"), hf_model=theirs), theirs.eval(), tokenizer


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        (",", " the Question"),
        ("est", " the Qu"),  # inside a token
        ("e Que", " th"),  # across two
        (["John", "ion", "uestion"], " the Q"),
        (" the", ""),
        ("é W", " the Question, John "),  # a character of two tokens
        (["y is", "s the", "."], " the Question, John é What no"),  # the prompt's own text stops nothing
    ],
)
def test_a_text_ends_before_its_first_stop(talker, stop, wanted):
    model, theirs, tokenizer = talker
    ids = torch.tensor([tokenizer.encode("Mary is")])
    whole = theirs.generate(ids, max_new_tokens=10)[0, ids.shape[1] :].tolist()
    stops = [stop] if isinstance(stop, str) else stop
    n_needed = next(n for n in range(11) if any(own in tokenizer.decode(whole[:n]) for own in stops))
    written = tlt.generate(model, ["Mary is", "No"], stop=stop, max_new_tokens=10).isel(prompt=0)
    assert written.completion.item() == wanted and tokenizer.decode(whole).startswith(wanted)
    assert written.new_id.values[: int(written.n_new_tokens)].tolist() == whole[:n_needed]
    assert not written.hit_limit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(n=2), "Pass temperature=1"),
        (dict(top_p=0.9), "Pass temperature=1"),
        (dict(n=0, temperature=1), "n=0 must be"),
        (dict(top_p=90, temperature=1), "at most 1"),
        (dict(top_p=0, temperature=1), "above 0"),
        (dict(stop=["a", ""]), "none of them empty"),
        (dict(stop=5), "must be a string"),
        (dict(n=2, temperature=1, prompts=tlt.Prompt("a", meta={"sample": 1})), "field sample"),
    ],
)
def test_bad_arguments_are_refused(model, arguments, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.generate(model, **{"prompts": TEXTS} | arguments)


def test_the_flags(model, folder, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    flags = "--n 2 --temperature 1 --top-p 0.9 --stop e --stop no --max-new-tokens 20"
    command = f"generate --model {folder('llama')} --data {tmp_path}/a.txt --out {tmp_path}/out {flags}"
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    prompts = tlt.read_prompts(tmp_path / "a.txt")
    wanted = tlt.generate(model, prompts, n=2, temperature=1, top_p=0.9, stop=["e", "no"], max_new_tokens=20)
    assert tlt.load(tmp_path / "out").completion.equals(wanted.completion) and not wanted.hit_limit.all()

import json

import pytest
from oracle import Oracle, close, scores_of

import tl_trajectory as tlt


def text(model, prompt, **options):
    return "".join(tlt.tokenize(model, prompt, **options).pieces[0])


def test_special_tokens(load):
    assert [text(load(family), "ab") for family in ("gpt2", "llama", "bert", "t5")] == [
        "ab",
        "<s>ab",
        "[CLS]ab[SEP]",
        "ab</s>",
    ]
    assert text(load("gpt2"), "ab", bos=True, eos=True) == "<s>ab</s>"
    assert text(load("llama"), "ab", bos=False) == "ab"
    assert text(load("llama"), "<s>ab") == text(load("llama"), "<s>ab", bos=True) == "<s>ab"
    assert text(load("t5"), "ab", eos=True) == "ab</s>"


def test_the_cue_opens_the_assistants_turn(model):
    prompt = tlt.Prompt.multiple_choice("Q{{7*7}}", ["x", "y"], template=tlt.Template(""))
    wanted = "<s><system>Be brief</s><user>Question: Q{{7*7}}\nA. x\nB. y</s><assistant>Answer:"
    assert text(model, prompt, chat=True, system="Be brief", bos=True) == wanted
    batch = tlt.tokenize(model, prompt, chat=True, position="option_B")
    assert "".join(batch.pieces[0][: batch.position[0] + 1]).endswith("B. y")
    close(
        tlt.trace(model, prompt, chat=True, system="Be brief").score,
        tlt.trace(model, tlt.Prompt(wanted, ["A", "B"])).score,
    )


def test_long_prompts_are_cut_or_left_out_on_request(load):
    prompts = [tlt.Prompt("123456789", id="long"), tlt.Prompt("12", id="short")]
    with pytest.warns(tlt.TrajectoryWarning, match="cut to 5 tokens: long"):
        assert text(load("bert"), prompts, max_tokens=5, too_long="cut") == "[CLS]789[SEP]"
    assert text(load("bert"), prompts, max_tokens=5, too_long="cut_end") == "[CLS]123[SEP]"
    assert tlt.trace(load("llama"), prompts, max_tokens=5, too_long="cut").n_cut.values.tolist() == [5, 0]
    with pytest.warns(tlt.TrajectoryWarning, match="left out: long"):
        run = tlt.trace(load("llama"), prompts, max_tokens=5, too_long="skip")
    assert list(run.prompt) == ["short"] and json.loads(run.attrs["left_out"]) == ["long"]
    with pytest.raises(tlt.TrajectoryError, match="more than the 512"):
        tlt.trace(load("llama"), prompts, max_tokens=513)
    with pytest.raises(tlt.TrajectoryError, match="2 mask tokens"):
        tlt.trace(load("bert"), "[MASK] a [MASK]")


@pytest.mark.parametrize(
    ("name", "label", "wanted"),
    [
        ("openai-community/gpt2", "A", {"A", "ĠA"}),
        ("openai-community/gpt2", "Zanzibar", {"Z", "ĠZ"}),
        ("google/flan-t5-small", "B", {"B", "▁B"}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "1", {"1"}),  # not the space that all digits share
    ],
)
def test_token_groups(load, name, label, wanted):
    run = tlt.trace(load(name), tlt.Prompt("It is", [label, "no"]), option_tokens="first", keep=())
    group = json.loads(run.attrs["option_tokens"])[label]
    assert set(load(name).tokenizer.convert_ids_to_tokens(group)) == wanted


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small", "google-bert/bert-base-cased"])
def test_real_encoders_equal_the_literal_calculation(load, prompts, name):
    run, oracle = tlt.trace(load(name), prompts[:4], keep=()), Oracle(name)
    for prompt in prompts[:4]:
        close(scores_of(run, prompt), oracle.scores(prompt))
        close(scores_of(run, prompt)[-1], oracle.option_scores(oracle.run(prompt.text)["logits"].numpy(), prompt))


def test_a_row_needs_room_beside_its_bos(model):
    with pytest.raises(tlt.TrajectoryError, match="no room for the text"):
        tlt.fit_lens(model, ["one text", "another"], max_tokens=1)

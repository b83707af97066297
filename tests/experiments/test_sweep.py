"""`sweep` gives what separate traces do."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import close, oracle_of, same_numbers

import tl_trajectory as tlt

TEXTS = ["What is the sum of all? Mary is", "What is the cat? John is the", "Who is the cat? It is"]
ANSWERS = {
    "token": dict(options=["yes", "no", "x"], answer="no"),
    "unanswered": dict(options=["yes", "no", "x"]),
    "whole": dict(options=["A", "B", "C"], choices=["the cat", "Mary is John", "no"], answer="B"),
    "open": dict(answer="the cat"),
    "none": {},
}
VECTOR = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
SOURCE = tlt.Prompt("Is Mary the sum? John is", spans={"start": (0, 2)})
EDITS = [
    tlt.Ablate("mlp", [2]),
    tlt.Ablate("attention", {1: [0, 3]}, position="all"),
    tlt.Ablate("residual", 3, reference=TEXTS[:2]),
    tlt.Substitute("attention", [0, 3], SOURCE),
    tlt.Substitute("residual_pre", 1, SOURCE, position=1),
    tlt.Steer(VECTOR, [1], position="all"),
    tlt.ProjectOut(VECTOR, [2, 3]),
    tlt.Noise("start"),
    tlt.MaskSpan("start"),
    tlt.DeleteSpan("start"),
    tlt.Hook("blocks.1.hook_mlp_out", lambda x, hook: 3 * x.flip(1), position=[1, 2, "decision"]),
    tlt.Hook("blocks.2.hook_resid_post", lambda x, hook: x + x.mean(1, keepdim=True)),
]
ALONE = [[], tlt.SkipBlocks([1, 2]), tlt.Circuit(["m0", "a2.h1"], "zeros"), tlt.Ablate("pattern", 2, heads=[1])]


def prompts_with(answers):
    return [tlt.Prompt(text, spans={"start": (0, text.index(" "))}, **ANSWERS[answers]) for text in TEXTS]


def followed_metric(metric, run, plain):
    """From a trace, for the option that the unedited one follows."""
    if metric == "margin":
        return plain.margin.values[:, -1] + tlt.compare(plain, run).final_shift.values
    if "answer_log_probability" in run:
        return run.answer_log_probability.values[:, -1]
    return run.score.sel(option="B").values[:, -1]


@settings(max_examples=20, phases=[Phase.generate])
@given(st.data())
def test_it_equals_separate_traces(load, data):
    model = load(data.draw(st.sampled_from(["llama", "gpt2"])))
    answers = data.draw(st.sampled_from(["token", "unanswered", "whole", "open"]))
    metric = data.draw(st.sampled_from(["margin", "log_probability"] if answers in ("whole", "open") else ["margin"]))
    together = st.lists(st.sampled_from(EDITS[:7] + EDITS[10:]), min_size=2, max_size=2)
    edits = dict(enumerate(data.draw(st.lists(st.sampled_from(EDITS + ALONE) | together, min_size=3, max_size=3))))
    layout = data.draw(st.sampled_from([{}, {"layout": "plain"}, {"batch_tokens": 7}]))
    require_separate_traces(model, prompts_with(answers), edits, metric, **layout)


@pytest.mark.parametrize("answers", ["token", "unanswered", "whole", "open"])
def test_every_edit_in_one_sweep_also_on_a_shortened_text(model, answers):
    """A few random draws miss some edits. A hook on whole rows would turn the fast layout off for all."""
    deleting = tlt.DeleteSpan("start")
    on_the_rest = [[deleting, EDITS[0]], [EDITS[3], deleting], [deleting, ALONE[1]]]
    edits = dict(enumerate([*EDITS[:-1], *ALONE[:-1], *on_the_rest]))
    require_separate_traces(model, prompts_with(answers), edits, "margin")


def test_the_kl_of_a_deletion_is_from_the_whole_text(model, folder):
    oracle = oracle_of(folder("llama"))
    swept = tlt.sweep(model, prompts_with("none"), {"cut": tlt.DeleteSpan("start")}, metric="kl")
    wanted = []
    for prompt in prompts_with("none"):
        texts = (prompt.text, prompt.text[prompt.spans["start"][1] :])
        before, after = (oracle.run(oracle.ids(text), whole=True)["logits"][-1].log_softmax(-1) for text in texts)
        wanted.append((before.exp() * (before - after)).sum())
    close(swept["shift"][:, 0], wanted)


def require_separate_traces(model, prompts, edits, metric, **layout):
    swept = tlt.sweep(model, prompts, edits, metric=metric, **layout)
    plain = tlt.trace(model, prompts, keep=())
    for label, own in edits.items():
        run = tlt.trace(model, prompts, edits=own, keep=())
        found = swept.sel(edit=str(label))
        close(found["shift"], followed_metric(metric, run, plain) - followed_metric(metric, plain, plain))
        assert found.flipped.values.tolist() == tlt.compare(plain, run).flipped.values.tolist()


@pytest.mark.parametrize("answers", ["open", "none"])
def test_a_flip_means_the_same_everywhere(model, answers):
    prompts = prompts_with(answers)
    direction = tlt.find_direction(model, ["Mary is", "Mary", "John is"], ["the cat", "the sum", "cat"])
    edits = {"steer": tlt.Steer(direction, [2], 2), "skip": tlt.SkipBlocks([3])}
    plain = tlt.trace(model, prompts, keep=())
    wanted = [
        tlt.compare(plain, tlt.trace(model, prompts, edits=own, keep=())).flipped.values for own in edits.values()
    ]
    steering = tlt.steering_sweep(
        model, prompts, direction, layers=[2], doses=2, metric="kl", n_examples=0, texts=TEXTS
    )
    assert np.any(wanted)
    assert tlt.sweep(model, prompts, edits, metric="kl").flipped.values.T.tolist() == np.array(wanted).tolist()
    assert steering.flipped.sel(layer=2, dose=2).values.tolist() == wanted[0].tolist()
    assert tlt.skip_sweep(model, prompts, 1, windows=[3]).flipped.values[:, 0].tolist() == wanted[1].tolist()


def test_a_function_as_the_metric_and_the_ranks(model, prompts):
    def metric(logits, prompts):
        return logits[:, 7] - logits[:, 9]

    edits = {"nothing": [], "small": tlt.Steer(VECTOR, [3], 0.01), "large": tlt.Steer(VECTOR, [3], 0.1)}
    swept = tlt.sweep(model, prompts, edits, metric=metric)
    ids = tlt.tokenize(model, prompts[0]).ids
    edited = model.run_with_hooks(ids, fwd_hooks=edits["large"].hooks(model, prompts[0]))
    close(swept["shift"][0, 2], (metric(edited[:, -1], None) - metric(model(ids)[:, -1], None)).item())
    assert tlt.summary(swept).index.tolist() == ["large", "small", "nothing"]
    assert swept.is_clear.values.tolist() == [False, True, True]


def test_it_resumes_and_refuses_a_changed_hook(model, questions, tmp_path):
    scales = [2.0]

    def swept(**options):
        hook = tlt.Hook("blocks.1.hook_mlp_out", lambda x, hook: scales[0] * x, position="decision")
        return tlt.sweep(model, questions, {"mlp": EDITS[0], "hook": hook}, **options)

    swept(out=tmp_path, shard=(0, 2))
    same_numbers(swept(out=tmp_path), swept())
    scales[0] = 3.0
    with pytest.raises(tlt.TrajectoryError, match="holds other work"):
        swept(out=tmp_path)


@pytest.mark.parametrize(
    "edits, message",
    [
        ([EDITS[0]], "maps labels to edits"),
        ({1: EDITS[0], "1": EDITS[1]}, "read alike"),
        ({"a": lambda x, hook: x}, "is no edit"),
        ({"a": tlt.MaskSpan("absent")}, "absent"),
        ({"a": tlt.Hook("ln_final.hook_out", lambda x, hook: 2 * x)}, "never fired|after the last block"),
    ],
)
def test_bad_edits_are_refused(model, questions, edits, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.sweep(model, questions, edits)

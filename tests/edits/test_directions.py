"""Steering, projections, circuits, neurons, several positions, knockouts and kept hook points."""

import literal
import numpy as np
import pytest
import torch
from literal import activations, writing
from oracle import close, oracle_of, same_numbers, scores_of

import tl_trajectory as tlt

PROMPT = tlt.Prompt("a bc de f", ["A", "B"], "A", "one", {"name": "bc"})
OTHER = tlt.Prompt("xyz", ["A", "B"], spans={"name": "y"})
VECTOR = torch.linspace(-1, 2, 32)
UNIT = VECTOR / VECTOR.norm()
NAME = [3, 4]


def project(x):
    x -= (x @ UNIT)[..., None] * UNIT


def knock_out(scores):
    scores[NAME[-1] + 1 :, :, NAME] = -torch.inf


EDITS = {
    tlt.Steer(VECTOR, [2, 0], 0.5): {("residual", i): lambda x: x[-1].add_(VECTOR / 2) for i in (0, 2)},
    tlt.Steer(np.stack([VECTOR, -VECTOR]), [2, 1], position="all", component="mlp"): {
        ("mlp", 2): lambda x: x.add_(VECTOR),
        ("mlp", 1): lambda x: x.sub_(VECTOR),
    },
    tlt.ProjectOut(3 * VECTOR, [1], position="all"): {("residual", 1): project},
    tlt.ProjectOut(VECTOR.tolist(), [0], position="name[-1]"): {("residual", 0): lambda x: project(x[NAME[-1]])},
    tlt.Ablate("attention", {1: [0, 3], -1: 2}): {
        ("heads", 1): lambda x: x[-1, ::3].zero_(),
        ("heads", 3): lambda x: x[-1, 2].zero_(),
    },
    tlt.Ablate("attention", heads={1: [2]}, position=["name", -1]): {
        ("heads", 1): lambda x: x.__setitem__(([*NAME, -1], 2), 0)
    },
    tlt.Ablate("mlp", [1, 3], neurons=range(20)): {("neurons", i): lambda x: x[-1, :20].zero_() for i in (1, 3)},
    tlt.MaskSpan("name", layers=[1, 2]): {("scores", i): knock_out for i in (1, 2)},
}


@pytest.mark.parametrize("edit", EDITS, ids=repr)
@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_an_edit_and_its_hooks_equal_the_hand_written_one(load, folder, family, edit):
    model = load(family)
    wanted = literal.scores(oracle_of(folder(family), None), PROMPT, EDITS[edit])
    run = tlt.trace(model, [PROMPT, OTHER], edits=edit)
    close(scores_of(run, PROMPT), wanted)
    assert repr(edit) in run.attrs["edits"] and abs(run.score - tlt.trace(model, [PROMPT, OTHER]).score).max() > 1e-3
    close(tlt.decompose(run).sum("component"), run.drift)
    if family == "llama":
        logits = model.run_with_hooks(tlt.tokenize(model, PROMPT).ids, fwd_hooks=edit.hooks(model, PROMPT))
        close(oracle_of(folder(family), None).option_scores(logits[0, -1].detach().numpy(), PROMPT), wanted[-1])


def test_edits_compose_in_order(model, folder):
    edits = [tlt.Steer(VECTOR, [1]), tlt.ProjectOut(VECTOR, [1])]
    same_numbers(
        tlt.trace(model, PROMPT, edits=edits).drop_vars("setup_hash"),
        tlt.trace(model, PROMPT, edits=edits[1]).drop_vars("setup_hash"),
    )
    wanted = literal.scores(
        oracle_of(folder("llama"), None), PROMPT, {("residual", 1): lambda x: (project(x[-1]), x[-1].add_(VECTOR))}
    )
    close(scores_of(tlt.trace(model, PROMPT, edits=edits[::-1]), PROMPT), wanted)


def test_substituting_neurons_at_a_spans_last_token(model, folder):
    oracle = oracle_of(folder("llama"), None)
    source = activations(oracle, OTHER.text, [("neurons", 0)])["neurons", 0]
    wanted = literal.scores(oracle, PROMPT, {("neurons", 0): writing(source, (NAME[-1], [1, 5]), (2, [1, 5]))})
    close(
        scores_of(
            tlt.trace(model, PROMPT, edits=tlt.Substitute("mlp", {0: [1, 5]}, OTHER, position="name[-1]")), PROMPT
        ),
        wanted,
    )


@pytest.mark.parametrize("position", ["decision", "all"])
@pytest.mark.parametrize("with_prompt", [False, True])
def test_steering_goes_on_under_generate(model, folder, position, with_prompt):
    oracle, ids = oracle_of(folder("llama"), None), tlt.tokenize(model, PROMPT).ids
    start = 0 if position == "all" else ids.shape[1] - 1
    wanted = ids
    for _ in range(5):
        with literal.changing(oracle, {("residual", 1): lambda x: x[start:].add_(VECTOR)}):
            wanted = torch.cat([wanted, oracle.run(wanted)["logits"].argmax().view(1, 1)], 1)
    arguments = dict(max_new_tokens=5, do_sample=False, stop_at_eos=False, verbose=False)
    with model.hooks(fwd_hooks=tlt.Steer(VECTOR, [1], position=position).hooks(model, PROMPT if with_prompt else None)):
        assert model.generate(ids, **arguments).tolist() == wanted.tolist()
    assert model.generate(ids, **arguments).tolist() != wanted.tolist()


def test_noise_depends_on_the_seed_and_the_prompt_alone(model):
    both = tlt.trace(model, [OTHER, PROMPT], edits=tlt.Noise("name"))
    close(both.score[1], tlt.trace(model, PROMPT, edits=tlt.Noise(position="name"), layout="plain").score[0])
    assert abs(both.score[1] - tlt.trace(model, PROMPT, edits=tlt.Noise("name", seed=1)).score[0]).max() > 1e-3


def test_any_hook_point_is_kept_in_the_prompts_order(model, questions, tmp_path):
    names = ["blocks.3.mlp.hook_post", "blocks.1.attn.hook_z", "blocks.0.attn.hook_rot_q"]
    for some in (
        names,
        ["blocks.1.ln2.hook_normalized", "hook_embed", "unembed.hook_in", "blocks.2.attn.hook_pattern"],
    ):
        tlt.trace(model, questions, keep=some, out=tmp_path, overwrite=True)
        run = tlt.load(tmp_path)
        for prompt in questions:
            cache = model.run_with_cache(tlt.tokenize(model, prompt).ids)[1]
            for name in some:
                wanted = cache[name][0, :, -1] if "pattern" in name else cache[name][0, -1]
                close(run[name].sel(prompt=prompt.id).dropna(run[name].dims[-1]), wanted)


@pytest.mark.parametrize("position", ["all", "decision"])
def test_a_logging_hook_gets_the_prompts_ids(model, questions, position):
    log = {}

    def note(x, hook, prompt_ids):
        log.update(zip(prompt_ids, x[:, -1], strict=True))

    run = tlt.trace(
        model, questions, keep="residual", edits=tlt.Hook("blocks.1.hook_resid_post", note, position=position)
    )
    close(torch.stack([log[prompt.id] for prompt in questions]), run.residual.sel(layer=1))


REFUSED = {
    "has 5 numbers, but .residual. of .* has 32": lambda: tlt.Steer(VECTOR[:5], [1]),
    "one vector, or one each": lambda: tlt.Steer(torch.ones(3, 32), [1, 2]),
    "names a block twice": lambda: tlt.Steer(VECTOR, [3, -1]),
    "NaN or infinite": lambda: tlt.Steer(VECTOR / 0, [1]),
    "must be a finite number": lambda: tlt.Steer(VECTOR, [1], "big"),
    "points nowhere": lambda: tlt.ProjectOut(0 * VECTOR, [1]),
    "either a span or position=": lambda: tlt.Noise(),
    "has no span 'x'": lambda: tlt.Noise("x"),
    "has 2 tokens there": lambda: tlt.Ablate("mlp", [1], position="name[2]"),
    "Neuron 48 is out of range": lambda: tlt.Ablate("mlp", {1: [48]}),
    "Only the MLP has neurons": lambda: tlt.Ablate("attention", [1], neurons=[1]),
    "no heads or neurons": lambda: tlt.Ablate("residual", {1: [1]}),
    "never fire": lambda: tlt.Ablate("attention", {1: []}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(model, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(model, PROMPT, edits=REFUSED[message]())

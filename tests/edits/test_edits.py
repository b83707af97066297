import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import close, first, first_of, oracle_of, scores_of, with_first
from tiny import STACKS

import tl_trajectory as tlt

VECTOR = torch.linspace(-1, 1, 32)
everywhere = pytest.mark.parametrize(("family", "stack"), STACKS)


def writing(value, at):
    def hook(module, args, output):
        edited = first(output).clone()
        edited[0, at] = value
        return with_first(output, edited)

    return hook


@everywhere
@pytest.mark.parametrize("layers", [[0], [1, 2], [-1]])
def test_skipping_equals_identity_blocks(load, folder, questions, family, stack, layers):
    oracle, run = (
        oracle_of(folder(family), stack),
        tlt.trace(load(family), questions, edits=tlt.SkipBlocks(layers), stack=stack),
    )
    for prompt in questions[:2]:
        close(scores_of(run, prompt), oracle.scores(prompt, hooks=oracle.skipping(layers)))
    assert (tlt.decompose(run).isel(layer=layers) == 0).all()
    assert tlt.aggregate(run).coherence.isel(layer=layers).isnull().all()


@everywhere
@pytest.mark.parametrize("component", ["attention", "mlp", "residual"])
def test_substitution_and_ablation_equal_the_written_patch(load, folder, questions, family, stack, component):
    oracle, (target, source, other) = oracle_of(folder(family), stack), questions[:3]
    outputs, at = [oracle.run(p.text)[component] for p in (source, other)], oracle.position(oracle.ids(target.text))
    cases = [
        (tlt.Substitute(component, [1, 2], source), outputs[0], at),
        (
            tlt.Substitute(component, [1, 2], {p.id: other if p is target else source for p in questions}),
            outputs[1],
            at,
        ),
        (tlt.Ablate(component, [1, 2], reference=[source, other]), sum(outputs) / 2, at),
    ]
    if component != "residual":
        cases.append((tlt.Ablate(component, [1, 2], position="all"), torch.zeros(4), slice(None)))
    for edit, values, where in cases:
        hooks = [(oracle.module(layer, component), writing(values[layer], where)) for layer in (1, 2)]
        close(
            scores_of(tlt.trace(load(family), questions, edits=edit, stack=stack), target),
            oracle.scores(target, hooks=hooks),
        )


@everywhere
def test_head_ablation_equals_the_written_patch(load, folder, questions, family, stack):
    oracle, prompt = oracle_of(folder(family), stack), questions[0]

    def zero(module, args):
        z = args[0].clone()
        z.view(1, z.shape[1], 4, -1)[0, oracle.position(oracle.ids(prompt.text)), 2] = 0
        return (z,)

    run = tlt.trace(load(family), questions, edits=tlt.Ablate("attention", [1], heads=[-2]), stack=stack)
    close(scores_of(run, prompt), oracle.scores(prompt, pre_hooks=[(first_of(oracle.blocks[1], oracle.output), zero)]))


def test_patching_a_span(model, folder):
    target, source = (
        tlt.Prompt(text, ["A", "B"], id=text, spans={"s": word}) for text, word in (("ab12cd", "12"), ("x34", "34"))
    )
    oracle = oracle_of(folder("llama"), None)
    hooks = [(oracle.blocks[1], writing(oracle.run(source.text, whole=True)["residual"][1, 2:4], slice(3, 5)))]
    run = tlt.trace(model, target, edits=tlt.Substitute("residual", [1], source, position="s"))
    close(scores_of(run, target), oracle.scores(target, hooks=hooks))


@everywhere
def test_edits_that_should_change_nothing(load, questions, family, stack):
    clean = tlt.trace(load(family), questions, stack=stack)
    for edit in (
        tlt.SkipBlocks([]),
        tlt.Substitute("mlp", [0, 1], questions),
        tlt.Substitute("attention", [1], questions, position="all"),
    ):
        close(tlt.trace(load(family), questions, edits=edit, stack=stack).score, clean.score)


@everywhere
def test_deleting_and_masking(load, folder, questions, family, stack):
    prompt, oracle = questions[0], oracle_of(folder(family), stack)
    start, end = prompt.spans["option_B"]
    deleted = tlt.trace(load(family), questions, edits=tlt.DeleteSpan("option_B"), stack=stack)
    close(
        scores_of(deleted, prompt),
        oracle.scores(replace(prompt, text=prompt.text[:start] + prompt.text[end:], spans={})),
    )
    assert deleted.text[0] == prompt.text
    twins = [tlt.Prompt(f"ab{digits}cd", ["A", "B"], id=digits, spans={"s": digits}) for digits in ("123", "987")]
    masked = tlt.trace(load(family), twins, edits=tlt.MaskSpan("s"), stack=stack)
    close(masked.score[0], masked.score[1])
    alone = tlt.trace(load(family), twins, edits=tlt.MaskSpan("s"), stack=stack, layout="plain", batch_size=1)
    close(alone.score[0], alone.score[1])
    ids = oracle.ids(twins[0].text)
    mask = ~torch.isin(ids, oracle.tokenizer("123", add_special_tokens=False, return_tensors="pt").input_ids)
    close(masked.score[0], oracle.scores(twins[0], attention_mask=mask.long()))


@everywhere
def test_hooks_in_run_with_hooks_give_the_same_logits(load, folder, questions, family, stack):
    model, oracle = load(family), oracle_of(folder(family), stack)
    batch, prefix = tlt.tokenize(model, questions), f"{stack or 'decoder'}_" * (oracle.kind == "t5")
    extra = {"decoder_input_ids": torch.zeros(6, 1, dtype=torch.long)} if prefix else {}
    edits = [
        tlt.SkipBlocks([1]),
        tlt.Ablate("attention", [1], heads=[0], reference=questions[:2]),
        tlt.Substitute("mlp", [0, 1], questions[::-1]),
        tlt.Hook(f"{prefix}blocks.1.hook_resid_post", lambda x, hook: x + VECTOR, position="decision"),
        tlt.MaskSpan("question"),
    ]
    if oracle.kind in ("bert", "t5"):
        with pytest.raises(tlt.TrajectoryError, match="discards edits"):
            edits.pop().hooks(model, questions, stack=stack)
    streams = []
    for edit in edits:
        hooks = [
            *edit.hooks(model, questions, stack=stack),
            (f"{prefix}blocks.{len(oracle.blocks) - 1}.hook_resid_post", lambda x, hook: streams.append(x)),
        ]
        with torch.no_grad():
            logits = model.run_with_hooks(
                batch.ids, attention_mask=batch.attention_mask, fwd_hooks=hooks, **extra
            ).numpy()
        logits = oracle.logits(streams[-1]) if stack else logits
        run = tlt.trace(model, questions, edits=edit, stack=stack)
        for row, prompt in enumerate(questions):
            close(scores_of(run, prompt)[-1], oracle.option_scores(logits[row, run.position.values[row]], prompt))


def test_hooks_without_prompts_and_with_the_users_tokens(load, folder, questions):
    model, oracle, prompt = load("gpt2"), oracle_of(folder("gpt2"), None), questions[0]
    ids = model.to_tokens(prompt.text, prepend_bos=True)
    for edit, arguments in (
        (tlt.Ablate("mlp", [1]), {}),
        (tlt.MaskSpan("question"), {"prompts": prompt, "tokens": ids}),
    ):
        logits = model.run_with_hooks(ids, fwd_hooks=edit.hooks(model, **arguments))[0, -1].detach().numpy()
        close(
            scores_of(tlt.trace(model, prompt, edits=edit, bos=True), prompt)[-1], oracle.option_scores(logits, prompt)
        )
    with pytest.raises(tlt.TrajectoryError, match="made for a batch of shape"):
        model.run_with_hooks(ids, fwd_hooks=tlt.MaskSpan("question").hooks(model, prompt))
    with pytest.raises(tlt.TrajectoryError, match="Pass them"):
        tlt.MaskSpan("question").hooks(model)


@everywhere
@pytest.mark.parametrize("site", ["hook_resid_pre", "hook_resid_post"])
def test_steering_is_booked_as_an_edit(load, questions, family, stack, site):
    name = f"{stack or 'decoder'}_" * (family in ("t5", "flan")) + f"blocks.1.{site}"
    edit = tlt.Hook(name, lambda x, hook: x.add_(VECTOR), label="steer", position="decision")
    clean, run = (tlt.trace(load(family), questions[2], edits=edits, stack=stack) for edits in ([], [edit]))
    terms = tlt.decompose(run)[0]
    close(terms.sum("component"), run.drift[0])
    assert terms.sel(component="edit")[1] != 0 and abs(terms.sel(component="edit").drop_sel(layer=1)).max() < 1e-6
    if site == "hook_resid_post":
        close(terms.sel(component="mlp")[:2], tlt.decompose(clean).sel(component="mlp")[0, :2])
    assert "steer" in json.loads(run.attrs["edits"])[0]


def test_edits_compose_in_order(model, questions):
    add, double = (
        tlt.Hook("blocks.1.hook_resid_post", f, position="decision")
        for f in (lambda x, hook: x + 1, lambda x, hook: x * 2)
    )
    both = tlt.Hook("blocks.1.hook_resid_post", lambda x, hook: (x + 1) * 2, position="decision")
    close(
        tlt.trace(model, questions, edits=[add, double, tlt.SkipBlocks(1)]).score,
        tlt.trace(model, questions, edits=[tlt.SkipBlocks(1), both]).score,
    )
    assert not np.allclose(
        tlt.trace(model, questions, edits=[double, add]).margin, tlt.trace(model, questions, edits=both).margin
    )


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (lambda: tlt.DeleteSpan("nope"), "no span 'nope'. Its spans are: instruction, question"),
        (lambda: tlt.MaskSpan("nope"), "no span 'nope'"),
        (lambda: tlt.MaskSpan("cue"), "holds the decision position"),
        (lambda: tlt.DeleteSpan("cue"), "holds the decision position"),
        (lambda: tlt.Ablate("mlp", []), "never fire"),
        (lambda: tlt.Ablate("mlp", [1.5]), "must be integers"),
        (lambda: tlt.Ablate("mlp", [0], heads=[1]), "Only attention has heads"),
        (lambda: tlt.Ablate("attention", [0], heads=[4]), "Head 4 is out of range"),
        (lambda: tlt.Ablate("cross_attention", [0]), "is not known"),
        (lambda: [tlt.Ablate("mlp", [1]), tlt.SkipBlocks([1])], "never fire in block 1"),
        (lambda: tlt.Substitute("mlp", [0], ["a", "b"]), "2 sources for 6 prompts"),
        (lambda: tlt.Substitute("mlp", [0], {"q0": "a"}), "no source for q1"),
        (lambda: tlt.Substitute("mlp", [0], tlt.Prompt("a"), position="all"), "must have as many"),
        (lambda: tlt.Hook("blocks.9.hook_resid_post", print), "no hook point"),
        (lambda: tlt.Hook("ln_final.hook_out", lambda x, hook: x), "never fired"),
        (lambda: tlt.Hook("blocks.0.attn.hook_result", lambda x, hook: x), "never fired"),
        (lambda: tlt.Hook("blocks.0.hook_resid_post", lambda x, hook: x[0]), "Return that shape"),
    ],
)
def test_edits_that_cannot_act_are_refused(model, questions, edits, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(model, questions, edits=edits())


def test_more_refusals(load, model, questions):
    with pytest.raises(tlt.TrajectoryError, match="leaves nothing"):
        tlt.trace(model, tlt.Prompt("all", spans={"s": "all"}), edits=tlt.DeleteSpan("s"))
    with pytest.raises(tlt.TrajectoryError, match="after the decision position"):
        tlt.trace(model, questions, position="question", edits=tlt.MaskSpan("option_A"))
    with pytest.raises(tlt.TrajectoryError, match="runs one step"):
        tlt.trace(load("t5"), questions, edits=tlt.Ablate("mlp", [0], position="question"))
    with pytest.raises(tlt.TrajectoryError, match="discards edits"):
        tlt.trace(load("bert"), questions, edits=tlt.Hook("blocks.0.attn.hook_pattern", lambda x, hook: x * 0))


@pytest.mark.parametrize(
    ("arguments", "queries", "keys"),
    [
        ({"name": 0, "position": "decision"}, slice(-1, None), [0]),
        ({"name": 0}, slice(1, None), [0]),
        ({"name": [0, 2], "position": -1}, slice(-1, None), [0, 2]),
        ({"name": [0, 1]}, slice(2, None), [0, 1]),
    ],
)
def test_any_position_can_be_masked(model, folder, questions, arguments, queries, keys):
    oracle, prompt = oracle_of(folder("llama")), questions[0]
    length = oracle.ids(prompt.text).shape[1]
    mask = torch.full((length, length), -torch.inf).triu(1)
    mask[queries, keys] = -torch.inf
    run = tlt.trace(model, prompt, edits=tlt.MaskSpan(**arguments))
    close(scores_of(run, prompt), oracle.scores(prompt, attention_mask=mask[None, None]))


@pytest.mark.parametrize("seed", [-1, None, 0.5])
def test_noise_takes_only_a_seed_that_can_be_used(seed):
    with pytest.raises(tlt.TrajectoryError, match="seed=.* whole number"):
        tlt.Noise("question", seed=seed)

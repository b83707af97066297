"""A `Hook` gets the axes that its help promises, and its change is used. Or it is refused."""

import pytest
import torch
from oracle import close, oracle_of, scores_of

import tl_trajectory as tlt

PROMPT = tlt.Prompt("What is 1+1? It", ["yes", "no"], "yes", id="p")
LAYOUTS = [{}, {"layout": "plain"}, {"batch_size": 4}]


@pytest.mark.parametrize(
    ("family", "name", "axes"),
    [
        ("mixtral", "blocks.1.mlp.hook_expert_weights", "batch × position, 3"),
        ("mixtral", "blocks.1.mlp.gate.hook_in", "batch × position, 32"),
        ("qwen3", "blocks.1.attn.hook_q_normed", "batch, 4, position, 8"),
        ("llama", "blocks.1.attn.hook_pattern", "batch, 4, position, position"),
        ("llama", "blocks.1.attn.hook_cos", "1, position, 8"),
        ("mamba", "blocks.1.mixer.conv1d.hook_in", "batch, 64, position"),
        ("t5", "decoder_blocks.1.cross_attn.hook_v", "batch, position of the other stack, 4, 8"),
    ],
)
def test_a_position_is_refused_where_the_axes_are_others(family, name, axes, load):
    edit = tlt.Hook(name, lambda x, hook: x * 0, position="decision")
    refusal = rf'runs over \({axes}\).*position="all"'
    for options in LAYOUTS:
        with pytest.raises(tlt.TrajectoryError, match=refusal):
            tlt.trace(load(family), PROMPT, edits=edit, **options)
    with pytest.raises(tlt.TrajectoryError, match=refusal):
        edit.hooks(load(family), PROMPT)


@pytest.mark.parametrize("options", LAYOUTS)
def test_the_remedy_silences_the_experts_of_the_last_token(options, load, folder):
    def silence(weights, hook):
        weights[-1] = 0

    def silence_output(module, args, output):
        output[0, -1] = 0

    oracle = oracle_of(folder("mixtral"))
    run = tlt.trace(load("mixtral"), PROMPT, edits=tlt.Hook("blocks.1.mlp.hook_expert_weights", silence), **options)
    close(scores_of(run, PROMPT), oracle.scores(PROMPT, hooks=[(oracle.module(1, "mlp"), silence_output)]))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "blocks.1.mlp.gate.hook_out"),
        ("gpt_oss", "blocks.1.mlp.router.hook_out"),
        ("gpt_oss", "blocks.1.mlp.hook_router_scores"),
        ("gemma4_large", "blocks.1.router.hook_out"),
        ("opt", "blocks.1.attn.hook_pattern"),
        ("bert", "blocks.1.attn.hook_attn_scores"),
    ],
)
def test_where_a_change_is_discarded_a_hook_may_only_read(family, name, load, folder):
    seen = []
    run = tlt.trace(load(family), PROMPT, edits=tlt.Hook(name, lambda x, hook: seen.append(x)))
    assert len(seen) == 1
    close(run.margin, tlt.trace(load(family), PROMPT).margin)
    for function in (lambda x, hook: x.flip(-1), lambda x, hook: x.zero_()):
        with pytest.raises(tlt.TrajectoryError, match=f"discards edits at {name}"):
            tlt.trace(load(family), PROMPT, edits=tlt.Hook(name, function))


def test_a_hook_at_the_experts_numbers_reroutes(load, folder):
    oracle = oracle_of(folder("mixtral"))
    edit = tlt.Hook("blocks.1.mlp.hook_expert_indices", lambda experts, hook: experts[:, :1].expand_as(experts))

    def first_twice(module, args, output):
        logits, weights, experts = output
        return logits, weights[:, :1].expand_as(weights), experts[:, :1].expand_as(experts)

    wanted = oracle.scores(PROMPT, hooks=[(oracle.module(1, "mlp").gate, first_twice)])
    close(scores_of(tlt.trace(load("mixtral"), PROMPT, edits=edit), PROMPT), wanted)


@pytest.mark.parametrize("is_cached", [True, False])
def test_in_generate_a_hook_with_a_position_sees_each_new_token_alone(is_cached, model, folder):
    """A hook on whole rows, which here only looks, turns the cache off."""
    oracle = oracle_of(folder("llama"))
    ids = oracle.ids(PROMPT.text)
    decision = ids.shape[1] - 1

    def negate_decisions(module, args, output):
        output[0, decision:] *= -3

    def negate_first(x, hook):
        x[:, 0] *= -3

    total = 0.0
    for _ in range(5):
        logits = oracle.run(ids, hooks=[(oracle.module(1, "mlp"), negate_decisions)])["logits"]
        total += float(logits.log_softmax(-1).max())
        ids = torch.cat([ids, logits.argmax().view(1, 1)], 1)
    edits = [tlt.Hook("blocks.1.hook_mlp_out", negate_first, position="decision")]
    edits += [] if is_cached else [tlt.Hook("blocks.0.hook_mlp_out", lambda x, hook: None)]
    close(tlt.generate(model, PROMPT, max_new_tokens=5, edits=edits).log_probability, [total])

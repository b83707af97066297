"""Experts as units, against mixtures that are written out by hand on the plain Hugging Face model."""

from functools import partial

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle import close, first_of, margin, oracle_of
from scipy.stats import binomtest
from tiny import MIXTURES
from torch.nn.functional import silu

import tl_trajectory as tlt
from tl_trajectory.cli import main
from tl_trajectory.engine.runner import Runner

EIGHT = ["mixtral", "qwen3_moe", "gpt_oss", *MIXTURES]
PROMPT = tlt.Prompt("Mary is the", ["yes", "no"], "yes", id="mary")
SOURCE = tlt.Prompt("What is John", ["yes", "no"], "yes", id="john")
EXPERTS = "mlp.experts block_sparse_moe.experts"


def expert_outputs(module, x):
    """Over (token, expert, d)."""
    if hasattr(module, "gate_up_proj_bias"):  # gpt-oss
        both = torch.einsum("td,edf->tef", x, module.gate_up_proj) + module.gate_up_proj_bias
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        return torch.einsum("tef,efd->ted", hidden, module.down_proj) + module.down_proj_bias
    gate, up = torch.einsum("td,efd->tef", x, module.gate_up_proj).chunk(2, -1)
    return torch.einsum("tef,edf->ted", silu(gate) * up, module.down_proj)


def literal(oracle, prompt=PROMPT, changes=None):
    """The margin, all activations, and by layer the weights and the experts' outputs. `changes` work in place."""
    weights, outputs = {}, {}

    def mixture(layer, module, args, output):
        x, chosen, own = args
        weights[layer] = torch.zeros(len(x), module.num_experts).scatter(1, chosen, own)
        (changes or {}).get(layer, len)(weights[layer])
        outputs[layer] = expert_outputs(module, x)
        return torch.einsum("te,ted->td", weights[layer], outputs[layer])

    modules = [first_of(block, EXPERTS) for block in oracle.blocks]
    seen = oracle.run(prompt.text, [(own, partial(mixture, layer)) for layer, own in enumerate(modules) if own])
    return margin(oracle.option_scores(seen["logits"].numpy(), prompt), 0), seen, weights, outputs


def writing(source, expert, tokens=slice(None)):
    return lambda weights: weights[tokens, expert].copy_(source[tokens, expert])


@pytest.mark.parametrize("family", EIGHT)
def test_each_ablation_and_substitution_equals_the_literal_one(load, folder, family):
    oracle = oracle_of(folder(family))
    before, _, own, _ = literal(oracle)
    theirs = literal(oracle, SOURCE)[2]
    assert any(((own[layer] == 0) & (theirs[layer] != 0)).any() for layer in own)
    for source, written in {"zeros": {layer: 0 * own[layer] for layer in own}, SOURCE: theirs}.items():
        grid = tlt.patch_sweep(load(family), PROMPT, "experts", sources=source, over="expert")
        wanted = [
            [literal(oracle, changes={layer: writing(values, e)})[0] - before for e in range(values.shape[1])]
            for layer, values in written.items()
        ]
        assert grid.layer.values.tolist() == list(own)
        close(grid["shift"][0], wanted)


@torch.no_grad()
@pytest.mark.parametrize("family", EIGHT)
def test_each_weight_and_direct_term_equals_the_literal_one(load, folder, family):
    oracle = oracle_of(folder(family))
    run = tlt.trace(load(family), [PROMPT, SOURCE], keep="experts").isel(prompt=0)
    shared = dict.fromkeys(range(4), torch.zeros(32))
    hooks = []
    for layer, block in enumerate(oracle.blocks):
        gate = first_of(block, "mlp.shared_expert_gate")

        def keep(module, args, output, layer=layer, gate=gate):
            shared[layer] = (output * (gate(args[0]).sigmoid() if gate else 1)).view(-1, 32)[-1]

        paths = "mlp.shared_expert mlp.shared_experts" if first_of(block, EXPERTS) else "mlp"
        hooks += [(module, keep)] if (module := first_of(block, paths)) else []
    oracle.run(PROMPT.text, hooks)
    _, seen, weights, outputs = literal(oracle)
    good, bad = (max(oracle.group(option), key=seen["logits"].__getitem__) for option in PROMPT.options)
    last = seen["residual"][-1]
    direction = (oracle.unembed.weight[good] - oracle.unembed.weight[bad]) * oracle.norm(last) / last
    direction *= oracle.scale * oracle.multipliers["mlp"]
    close(run.shared_direct_term, [shared[layer] @ direction for layer in range(4)])
    assert bool(hooks) == (family in ("qwen2_moe", "glm4_moe", "deepseek_v3"))
    for layer in range(4):
        if layer in weights:
            close(run.expert_weight[layer], weights[layer][-1])
            close(run.expert_direct_term[layer], weights[layer][-1] * (outputs[layer][-1] @ direction))
        else:
            assert run.expert_weight[layer].isnull().all() and run.expert_direct_term[layer].isnull().all()


@pytest.mark.parametrize("layout", ["packed", "bucketed", "plain"])
def test_edits_in_a_batch_equal_the_literal_ones(load, folder, layout):
    oracle = oracle_of(folder("olmoe"))
    _, _, own, _ = literal(oracle)
    theirs = literal(oracle, SOURCE)[2]
    idle, chosen = int(own[3][-1].argmin()), int(own[1][-1].argmax())
    cases = [
        (tlt.Ablate("experts", {1: [chosen]}), {1: writing(0 * own[1], chosen, -1)}),
        (tlt.Substitute("experts", [0, 3], source=SOURCE), {n: writing(theirs[n], ..., -1) for n in (0, 3)}),
        (tlt.Steer({idle: 0.25}, [3], 2, component="experts"), {3: lambda weights: weights[-1, idle].add_(0.5)}),
    ]
    prompts = [tlt.Prompt("Mary is the one", ["yes", "no"], "no"), PROMPT]
    options = {"bucketed": {"keep": ["experts", "patterns"]}, "plain": {"layout": "plain"}}.get(layout, {})
    for edit, changes in cases:
        run = tlt.trace(load("olmoe"), prompts, edits=edit, **{"keep": "experts"} | options)
        assert run.attrs["layout"].startswith(layout)
        after, _, weights, _ = literal(oracle, changes=changes)
        close(run.margin[1, -1], after)
        close(run.expert_weight[1], [weights[layer][-1] for layer in range(4)])


def test_the_gradient_covers_the_experts_of_either_pass(load, folder):
    oracle = oracle_of(folder("olmoe"))
    own, theirs = (literal(oracle, prompt)[2][2] for prompt in (PROMPT, SOURCE))
    cells = {"sources": SOURCE, "over": "expert", "layers": [2], "positions": "decision", "audit": 0}
    step = 0.02 * (theirs - own)
    assert ((own[-1] == 0) & (theirs[-1] != 0)).any()
    ends = [[literal(oracle, changes={2: writing(own + way, e, -1)})[0] for e in range(6)] for way in (step, -step)]
    grid = tlt.patch_sweep(load("olmoe"), PROMPT, "experts", method="gradient", **cells)
    close(grid["shift"][0, 0], np.subtract(*ends) / 0.04, 2e-3)
    whole = literal(oracle, changes={2: writing(theirs, ..., -1)})[0] - literal(oracle)[0]
    integrated = tlt.patch_sweep(load("olmoe"), PROMPT, "experts", method="integrated", steps=40, **cells)
    close(integrated["shift"].sum(), whole, 0.05)


def test_an_expert_that_does_not_run_costs_no_pass(load, questions, monkeypatch):
    model = load("olmoe")
    sweep = partial(tlt.patch_sweep, model, questions, "experts", over="expert", positions="decision")
    runs = tlt.trace(model, [*questions, SOURCE], keep="experts").expert_weight.values != 0
    patched = []
    run = Runner.run

    def counting(self, jobs, reading, variants=(), *args):
        patched.extend(own for own in variants if own.added.patches and own.added.patches[0].units)
        return run(self, jobs, reading, variants, *args)

    monkeypatch.setattr(Runner, "run", counting)
    ablated = sweep(sources="zeros")
    assert len(patched) == 6 * 4 * 2
    assert ((ablated["shift"] != 0) == runs[:-1]).all()
    patched.clear()
    sweep(sources=SOURCE)
    assert len(patched) == (runs[:-1] | runs[-1]).sum() < runs[:-1].size


def test_the_largest_estimates_are_confirmed_also_where_an_expert_is_idle(load, questions):
    sweep = partial(tlt.patch_sweep, load("olmoe"), questions, "experts", sources="zeros", over="expert")
    exact = sweep(positions="decision")
    estimated = sweep(positions="decision", method="gradient", audit=8)
    is_top = estimated.confirmed_shift.notnull().values
    others = exact["shift"].values[~estimated.chooses.values][:, is_top]
    assert is_top.sum() == 8 and (others == 0).any()
    close(estimated.confirmed_shift.values[is_top], others.mean(0))


def test_a_steered_expert_acts_on_new_tokens(load, folder):
    oracle = oracle_of(folder("olmoe"))
    ids = oracle.ids(PROMPT.text)
    start = ids.shape[1]

    def raised(module, args, output):
        output[start - 1 :] += 3 * expert_outputs(module, args[0])[start - 1 :, 4]

    for _ in range(4):
        logits = oracle.run(ids, [(first_of(oracle.blocks[1], EXPERTS), raised)])["logits"]
        ids = torch.cat([ids, logits.argmax().view(1, 1)], 1)
    write = partial(tlt.generate, load("olmoe"), PROMPT.text, max_new_tokens=4)
    steered = write(edits=tlt.Steer({4: 3}, [1], component="experts")).completion.item()
    assert steered == oracle.tokenizer.decode(ids[0, start:]) != write().completion.item()


def test_routing_and_terms_are_summarised_by_group(load, questions):
    run = tlt.trace(load("qwen2_moe"), questions, keep="experts")
    table = tlt.summary(tlt.decompose(run, "routing"), by=run["kind"])
    assert len(table) == 2 * 3 * 6
    for (kind, layer, expert), row in table.iterrows():
        weights = run.expert_weight.sel(layer=layer, expert=expert).values[run["kind"] == kind]
        wilson = binomtest(np.count_nonzero(weights), 3).proportion_ci(method="wilson")
        close([row.share_low, row.share_high, row.mean_weight], [*wilson, weights.mean()])
    largest = abs(run.expert_direct_term.mean("prompt")).to_series().idxmax()
    assert tlt.summary(tlt.decompose(run, "experts")).index[0] == largest


def test_in_16_bits_the_noise_covers_a_router_that_chooses_otherwise(folder):
    oracle = oracle_of(folder("glm4_moe"))
    before, _, own, _ = literal(oracle)
    moves = []
    for layer, weights in own.items():
        weakest = int(weights[-1].where(weights[-1] > 0, 9).argmin())
        for idle in np.flatnonzero(weights[-1] == 0):
            other = weights.clone()
            other[-1, [weakest, idle]] = weights[-1, [idle, weakest]]
            moves.append(abs(literal(oracle, changes={layer: writing(other, ..., -1)})[0] - before))
    run = tlt.trace(tlt.load_model(folder("glm4_moe"), dtype="bfloat16"), [PROMPT, SOURCE])
    assert max(moves) < run.attrs["noise"] < 10 * max(moves)


@pytest.mark.filterwarnings("ignore::tl_trajectory.TrajectoryWarning")
def test_the_figures_show_a_planted_expert_and_not_those_that_luck_chose(load):
    prompts = [tlt.Prompt(f"{i} is", ["yes", "no"], "yes", meta={"kind": "ab"[i % 2]}) for i in range(60)]
    run = tlt.trace(load("olmoe"), prompts, keep="experts").reindex(expert=range(500))
    rng = np.random.default_rng(0)
    run["expert_direct_term"][:] = rng.normal(size=run.expert_weight.shape)
    run["expert_direct_term"][:, 2, 7] += 2
    run["expert_weight"][:] = rng.random(run.expert_weight.shape) < 0.3
    run["expert_weight"][:, 1, 9] = run["kind"] == "a"
    terms, routing = tlt.plot.experts(run, 101), tlt.plot.routing(run, 21, by="kind")
    assert [ax.get_yticklabels()[0].get_text() for ax in (terms, routing)] == ["2.7", "1.9"]
    assert sum(bar.get_facecolor()[3] == 1 for bar in terms.patches[1:]) <= 12  # 5 are expected
    first, second = (np.array(bars.lines[0].get_xdata(), float) for bars in routing.containers)
    assert (first[0], second[0]) == (100, 0) and np.abs(first - second)[1:].mean() < 25


def test_the_flags_equal_the_edits(load, folder, tmp_path):
    flags = "--data sample:questions --limit 2 --keep experts --ablate experts:1.2 --steer experts:2.0,2.5:0.5"
    result = CliRunner().invoke(main, ["trace", "--model", folder("olmoe"), "--out", str(tmp_path), *flags.split()])
    assert result.exit_code == 0, result.output
    edits = [tlt.Ablate("experts", {1: [2]}), tlt.Steer({0: 0.5, 5: 0.5}, [2], component="experts")]
    wanted = tlt.trace(load("olmoe"), tlt.sample_prompts(limit=2), keep="experts", edits=edits)
    close(tlt.load(tmp_path).expert_weight, wanted.expert_weight)


def test_what_cannot_be_done_is_refused_with_the_reason(load, model):
    with pytest.raises(tlt.TrajectoryError, match="none of its blocks has a module named `experts`"):
        tlt.trace(model, PROMPT, keep="experts")
    with pytest.raises(tlt.TrajectoryError, match=r"Only the blocks \[0, 2, 3\] have"):
        tlt.trace(load("qwen2_moe"), PROMPT, edits=tlt.Ablate("experts", {1: [0]}))
    with pytest.raises(tlt.TrajectoryError, match="Expert 6 is out of range"):
        tlt.trace(load("olmoe"), PROMPT, edits=tlt.Ablate("experts", {1: [6]}))
    with pytest.raises(tlt.TrajectoryError, match="Pass it to trace"):
        tlt.Ablate("experts", [1]).hooks(load("olmoe"), PROMPT)
    table = tlt.check(load("gemma4_large"))
    assert table.attrs["experts"] == "2 of 3 a token, in 4 blocks"
    assert table.supported["expert edits"] and "as by a norm" in table.reason["expert terms"]
    assert "expert_direct_term" not in tlt.trace(load("gemma4_large"), PROMPT, keep="experts")

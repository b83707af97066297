"""A variant runs only its cone, and gives what a whole pass gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracle import close

from tl_trajectory.engine.choosing import Needs, runner_for
from tl_trajectory.engine.jobs import Call, Effects, Job, Mask, Patch, Variant
from tl_trajectory.engine.recording import record, record_variants
from tl_trajectory.engine.selfcheck import checked
from tl_trajectory.models.network import Network
from tl_trajectory.work.settings import Settings

COMPONENTS = ("input", "output", "attention", "mlp", "heads", "query", "key", "value", "neurons", "embedding")
FLIP = Call(lambda x, hook, ids: 1.5 * x.flip(1), "flip")


def runner_of(model, **settings):
    net = Network(model)
    return replace(runner_for(net, checked(net), Job(np.arange(20, 32), [0]), Settings(), Needs()), **settings)


def random_effects(rng, runner, length):
    """Up to two patches, masks or skips within the first `length` positions."""
    effects = Effects()
    for _ in range(rng.integers(1, 3)):
        positions = sorted(rng.permutation(length)[: rng.integers(1, 3)].tolist())
        sites = [site for name in COMPONENTS for site in runner.wiring.sites.of(name)]
        site = sites[rng.integers(len(sites))]
        values = torch.from_numpy(rng.normal(size=(1, len(positions), *site.shape))).float()
        units = (int(rng.integers(site.shape[0])),) if site.component in ("heads", "key", "neurons") else None
        choices = [
            Effects((Patch((site,), positions, values, units),)),
            Effects((Patch((site,), positions, values, action="add"),)),
            Effects((Patch((site,), positions, None, units),)),
            Effects((Patch((site,), range(positions[0], positions[-1] + 1), action=FLIP),)),
            Effects(skipped=frozenset([site.layer])),
        ]
        if runner.wiring.masking == "scores" and length > 1:
            choices.append(Effects(masks=(Mask([min(positions[0], length - 2)], (None, (site.layer,))[length % 2]),)))
        effects += choices[rng.integers(len(choices))]
    return effects


def without_calls(effects):
    return replace(effects, patches=tuple(patch for patch in effects.patches if patch.action is not FLIP))


FAMILIES = ["llama", "gpt2", "pythia", "gemma3", "gemma4", "gpt_oss", "opt", "qwen3_5", "bloom", "bert", "t5"]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=12, phases=[Phase.generate])
@given(seed=st.integers(0, 2**31), tokens=st.sampled_from([1, 25, 500]))
def test_the_cone_equals_whole_passes(load, family, seed, tokens):
    rng = np.random.default_rng(seed)
    runner = runner_of(load(family), tokens=tokens)
    stem = rng.integers(20, 300, 16)
    shortest = 1 if family == "t5" else 14
    common = random_effects(rng, runner, shortest) if rng.random() < 0.6 else Effects()
    pool = [random_effects(rng, runner, shortest) for _ in range(6)]
    if rng.random() < 0.8:  # with a function, variants take rows of their own
        pool = [without_calls(effects) for effects in pool]
    if common.skipped or any(effects.skipped for effects in pool):  # a function in a skipped block is an error
        pool = [without_calls(effects) for effects in pool]
        common = without_calls(common) if rng.random() < 0.5 or common.skipped else common
        pool = [replace(effects, skipped=frozenset()) for effects in pool] if common.called_spans() else pool
    jobs = []
    for _ in range(4):
        ids = np.r_[stem[: rng.integers(10, 17)], rng.integers(20, 22, 5)]
        reads = [0] if family == "t5" else sorted({len(ids) - 1, int(rng.integers(8, len(ids)))})
        jobs.append(Job(ids, reads, common))
    variants = [
        Variant.of(jobs, job, effects, key=effects) for job in range(4) for effects in pool if rng.random() < 0.5
    ]
    last = [runner.wiring.sites.of("output")[-1:]]
    whole = [replace(jobs[own.base], effects=common + own.added) for own in variants]
    cones = record_variants(runner, jobs, variants, last)
    for (cone,), (wanted,) in zip(cones, record(runner.plain(), whole, last), strict=True):
        close(cone, wanted)


@pytest.fixture
def blocks_work(monkeypatch):
    """For each block, the tokens of each call of its MLP."""

    def watch(model):
        calls = [[] for _ in model.blocks]
        for own, block in zip(calls, model.blocks, strict=True):
            linear = block.mlp.out.original_component
            counted = lambda x, own=own, real=linear.forward: own.append(x.shape[:-1].numel()) or real(x)  # noqa: E731
            monkeypatch.setattr(linear, "forward", counted)
        return calls

    return watch


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@settings(max_examples=10, phases=[Phase.generate])
@given(
    cells=st.lists(
        st.tuples(st.sampled_from(["input", "mlp", "output"]), st.integers(0, 3), st.integers(0, 15)),
        min_size=1,
        max_size=9,
    )
)
def test_no_more_than_the_cone_runs_and_all_in_one_batch(load, family, cells, blocks_work):
    runner = runner_of(load(family), thin=False)
    sites = [runner.wiring.sites.at(component, layer) for component, layer, _ in cells]
    jobs = [Job(np.arange(20, 36), [15])]
    patches = [Patch((site,), [cell[2]]) for site, cell in zip(sites, cells, strict=True)]
    variants = [Variant.of(jobs, 0, Effects((patch,))) for patch in patches]
    calls = blocks_work(load(family))
    record_variants(runner, jobs, variants, [runner.wiring.sites.of("output")[-1:]])
    for layer, (trunk, *branches) in enumerate(calls):
        running = [cell for cell, site in zip(cells, sites, strict=True) if site.first_block <= layer]
        cone = sum(16 - position if runner.layout == "packed" else 16 for _, _, position in running)
        assert (trunk, branches) == (16, [cone] if running else [])


def test_a_job_is_read_at_many_positions(model, blocks_work):
    runner = runner_of(model)
    ids = np.arange(20, 40)
    outputs = [runner.wiring.sites.of("output")]
    calls = blocks_work(model)
    ((together,),) = record(runner, [Job(ids, [3, 11, 19])], outputs)
    assert calls == [[20], [20], [20], [3]]
    alone = record(runner.plain(), [Job(ids[: end + 1], [end]) for end in (3, 11, 19)], outputs)
    close(together, torch.cat([values for (values,) in alone], 1))

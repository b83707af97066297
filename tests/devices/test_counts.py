"""What would keep a GPU waiting, counted on a narrow model with the depth, heads and batch size of an 8B one."""

import pytest
import shapes
from accelerator import GPU_TOKENS, Works, counted

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def works(tmp_path_factory):
    model = tlt.load_model(shapes.build("narrow", tmp_path_factory.mktemp("narrow"), "float32"), device="cpu")
    tlt.check(model)
    return Works(model, batch_tokens=GPU_TOKENS)


def test_a_map_of_heads_fills_its_passes(works):
    passes = counted(works.heads()).passes
    assert len(passes) <= 8 and sum(passes) > 16 * 32 * 32


def test_only_the_estimates_of_neurons_reach_the_host(works):
    assert 64 * 32 * 224 < sum(counted(works.neurons()).reads) <= 1.5e6


def test_only_the_sums_of_edges_reach_the_host(works):
    reads = counted(works.edges()).reads
    assert len(reads) <= 100 and 805_000 < sum(reads) <= 20e6

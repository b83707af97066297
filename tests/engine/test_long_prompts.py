"""A long prompt costs memory in proportion to its length, and gives the model's own numbers."""

import pytest
import tiny
import torch
import transformers
from oracle import close, same_numbers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tl_trajectory as tlt
from tl_trajectory.engine import choosing, noise
from tl_trajectory.engine.layouts import rows, tiles
from tl_trajectory.models.wiring import attention


def prompt_of(n_tokens, opening="", letter="x"):
    return tlt.Prompt(opening + "xyz" + letter * (n_tokens - 4), ["A", "B"], "A", spans={"name": (1, 3)})


class Largest(TorchDispatchMode):
    """Records the size of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("long")
    torch.manual_seed(0)
    settings = tiny.GROUPED | dict(max_position_embeddings=1 << 20, num_hidden_layers=2, initializer_range=0.2)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


WORKS = {
    "trace": lambda model, n: tlt.trace(model, prompt_of(n)),
    "masked": lambda model, n: tlt.trace(model, prompt_of(n), edits=tlt.MaskSpan("name")),
    "tokens": lambda model, n: tlt.trace_tokens(model, prompt_of(n).text),
    "steps": lambda model, n: tlt.trace_steps(model, prompt_of(n), max_new_tokens=2),
    "map": lambda model, n: tlt.patch_sweep(model, prompt_of(n), "mlp", sources="zeros", over=None, positions="all"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("work", WORKS)
def test_no_tensor_grows_with_the_square_of_the_length(long_folder, work, dtype):
    model = tlt.load_model(long_folder, dtype=dtype)
    tlt.check(model)
    sizes = []
    for n in (640, 1920):
        with Largest() as largest:
            WORKS[work](model, n)
        sizes.append(largest.size)
    assert sizes[1] <= 3.3 * sizes[0] and sizes[1] < 4 * 1920**2 / 2


def test_that_measure_sees_a_whole_pattern(long_folder):
    with Largest() as largest:
        tlt.trace(tlt.load_model(long_folder), prompt_of(1800), layout="plain")
    assert largest.size >= 4 * 4 * 1800**2


def test_masks_are_not_kept_for_a_long_prompt(long_folder, monkeypatch):
    kept = []
    attend = tiles.Tiling.attend
    monkeypatch.setattr(tiles.Tiling, "attend", lambda self, *args: (attend(self, *args), kept.append(self.known))[0])
    model = tlt.load_model(long_folder)
    tlt.check(model)
    kept.clear()
    found = WORKS["masked"](model, 4200)
    assert kept and not any(kept)
    same_numbers(found, tlt.trace(model, prompt_of(4200), edits=tlt.MaskSpan("name"), layout="plain"))


def test_unshared_runs_take_the_causal_kernel_and_never_cudnns(long_folder, monkeypatch):
    model = tlt.load_model(long_folder)
    tlt.check(model)
    calls = []

    def spy(q, k, v, mask, **options):
        calls.append((mask is None, torch.backends.cuda.cudnn_sdp_enabled()))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", spy)
    prompts = [prompt_of(300, "Read this. ", letter) for letter in "pq"]
    run = tlt.trace(model, prompts)
    tlt.trace(model, prompt_of(9))
    assert set(calls) == {(True, False)} and torch.backends.cuda.cudnn_sdp_enabled()
    same_numbers(run, tlt.trace(model, prompts, layout="plain"))
    maps = [
        tlt.patch_sweep(model, prompts, "mlp", sources="zeros", over=[3, 140, 290], layout=layout)
        for layout in ("auto", "plain")
    ]
    close(*(own["shift"] + own.final_margin for own in maps))


def test_a_long_prompt_is_still_compared_with_the_models_own_attention(long_folder, monkeypatch):
    monkeypatch.setattr(choosing, "TESTED", ())
    assert tlt.trace(tlt.load_model(long_folder), prompt_of(700)).attrs["layout"] == "packed"
    monkeypatch.setattr(attention, "_window", lambda net, layer: 600)
    assert "longest prompt" in tlt.trace(tlt.load_model(long_folder), prompt_of(700)).attrs["layout_reason"]


def test_a_long_prompts_noise_is_that_against_a_whole_pass(long_folder, monkeypatch):
    in_pieces = tlt.trace(tlt.load_model(long_folder, dtype="bfloat16"), prompt_of(700)).attrs["noise"]
    monkeypatch.setattr(noise, "own_outputs", lambda runner, jobs: noise.outputs(runner.plain(), jobs))
    whole = tlt.trace(tlt.load_model(long_folder, dtype="bfloat16"), prompt_of(700)).attrs["noise"]
    assert 0 < whole / 2 < in_pieces < 2 * whole


def test_a_prompt_that_is_fed_in_pieces_is_continued_alike(load):
    prompts = [prompt_of(300).text, prompt_of(190, letter="q").text]
    edit = tlt.Ablate("mlp", [1], position="all")
    for family in ("llama", "mistral"):
        found, wanted = (
            tlt.generate(load(family), prompts, edits=edit, max_new_tokens=4, layout=layout)
            for layout in ("auto", "plain")
        )
        same_numbers(found, wanted)


def test_patterns_that_cannot_fit_are_refused_at_once(long_folder, monkeypatch):
    monkeypatch.setattr(rows, "memory_of", lambda device: 8e9)
    model = tlt.load_model(long_folder)
    with pytest.raises(tlt.TrajectoryError, match=r"100,000 tokens.*about 480 GB.*attention patterns are read"):
        tlt.trace(model, prompt_of(100_000), keep="patterns")

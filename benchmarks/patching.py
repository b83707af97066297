"""Time patch_sweep against transformer_lens.patching on the same model and pairs, and show how it grows."""

import random
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import numpy as np
import torch
import transformers
from timing import hardware, print_race, race, require_agreement
from torch import Tensor
from transformer_lens import patching

import tl_trajectory as tlt
from tl_trajectory.cli import flags

NAMES = "John Mary Tom James Dan Martin Amy Laura Sarah David Paul Anna Kate Mark Peter Alice Emma Jack".split()
TEXT = "{opening} {first} and {second} went to the {place}, {giver} gave the bag to"
MAPS = {
    "position": ("residual_pre", patching.get_act_patch_resid_pre),
    "head": ("attention", patching.get_act_patch_attn_head_out_all_pos),
}
OURS = "tl_trajectory"


def pairs(model: Any, n: int, early: bool = False) -> tuple[list[tlt.Prompt], list[str], dict[str, int]]:
    """Corrupt prompts, clean sources, and each name's token. They differ in the giver, or `early` too."""
    encodings = {name: model.tokenizer.encode(f" {name}", add_special_tokens=False) for name in NAMES}
    tokens = {name: ids[0] for name, ids in encodings.items() if len(ids) == 1}
    rng = random.Random(0)
    prompts = []
    sources = []
    for number in range(n):
        receiver, giver = rng.sample(list(tokens), 2)
        order = (receiver, giver) if number % 2 else (giver, receiver)
        text = partial(TEXT.format, first=order[0], second=order[1], place=rng.choice(["shops", "park", "office"]))
        prompts.append(
            tlt.Prompt(text(opening="After" if early else "When", giver=receiver), [receiver, giver], receiver)
        )
        sources.append(text(opening="When", giver=giver))
    return prompts, sources, {name: tokens[name] for prompt in prompts for name in prompt.options}


def ours(model: Any, over: str, n: int, early: bool = False) -> Callable[[], np.ndarray]:
    prompts, sources, tokens = pairs(model, n, early)

    def mean_margins() -> np.ndarray:
        grid = tlt.patch_sweep(
            model,
            prompts,
            MAPS[over][0],
            sources=sources,
            over=over,
            align="end",
            option_tokens=tokens,
            bos=True,
            progress=False,
        )
        return (grid.mean_shift + grid.final_margin.mean()).values

    return mean_margins


class LastLogitsOnly:
    """A model that unembeds only the last position."""

    def __init__(self, model: Any) -> None:
        self.cfg = model.cfg
        self.run_with_hooks = partial(model.run_with_hooks, logits_to_keep=1)


def theirs(model: Any, over: str, n: int, early: bool, is_lean: bool) -> Callable[[], np.ndarray]:
    prompts, sources, tokens = pairs(model, n, early)
    corrupt, clean = (tlt.tokenize(model, own, bos=True).ids for own in (prompts, sources))
    options = torch.tensor([[tokens[name] for name in prompt.options] for prompt in prompts], device=corrupt.device)

    def mean_margin(logits: Tensor) -> Tensor:
        return -logits[:, -1].gather(1, options).diff().mean()

    def mean_margins() -> np.ndarray:
        cache = model.run_with_cache(clean)[1]
        return MAPS[over][1](LastLogitsOnly(model) if is_lean else model, corrupt, cache, mean_margin).cpu().numpy()

    return mean_margins


@click.group()
def main() -> None:
    """Benchmarks of patching maps, on pairs that ask for an indirect object."""
    torch.set_grad_enabled(False)


model_option = click.option("--model", "name", default="openai-community/gpt2", show_default=True)


@main.command()
@model_option
@click.option("--pairs", "n", default=8, show_default=True)
@click.option("--over", "maps", multiple=True, type=click.Choice(list(MAPS)), help="By default both maps.")
@click.option("--early", is_flag=True, help="Let each pair differ at its first word too, so that nothing is shared.")
@click.option("--lean/--no-lean", default=True, help="Also time a TransformerLens that unembeds one position.")
@click.option("--repeats", default=3, show_default=True)
def speed(name: str, n: int, maps: tuple[str, ...], early: bool, lean: bool, repeats: int) -> None:
    """The stream by layer and position, and the heads' outputs by layer and head."""
    model = tlt.load_model(name)
    tlt.check(model)
    print(f"{name}; {hardware()}; {repeats} repeats")
    for over in maps or MAPS:
        contestants = {OURS: ours(model, over, n, early), "TL": theirs(model, over, n, early, False)}
        if lean:
            contestants["TL, last logits only"] = theirs(model, over, n, early, True)
        found = race(contestants, repeats)
        for contestant, item in found.items():
            require_agreement(contestant, item.result, found[OURS].result, float(abs(item.result).max()), torch.float32)
        n_tokens = tlt.tokenize(model, pairs(model, n)[0], bos=True).ids.numel() * found[OURS].result.size
        print_race(f"By layer and {over}: {n} pairs", found, n_tokens, OURS)


@main.command()
@model_option
@click.option("--sizes", default="30,300", type=flags.integers, show_default=True)
def growth(name: str, sizes: list[int]) -> None:
    """Time and peak memory of the map by position, as the pairs grow."""
    model = tlt.load_model(name)
    ours(model, "position", 2)()
    print("| Pairs | Seconds | Peak MB |\n|---|---|---|")
    for n in sizes:
        measured = race({OURS: ours(model, "position", n)}, 1)[OURS]
        print(f"| {n} | {measured.seconds[0]:.1f} | {measured.megabytes[0]:.0f} |", flush=True)


@main.command()
@click.option("--pairs", "n", default=8, show_default=True)
@click.option("--layers", default=4, show_default=True)
@click.option("--width", default=256, show_default=True)
def experts(n: int, layers: int, width: int) -> None:
    """The exact map of 128 random experts, 8 a token, at the decision, against a bare pass for each cell."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    sizes = {"hidden_size": width, "moe_intermediate_size": width * 3 // 8, "head_dim": width // 4}
    counts = {"num_hidden_layers": layers, "num_attention_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    warnings.simplefilter("ignore", tlt.TrajectoryWarning)  # random weights do not do the task
    torch.manual_seed(0)
    plain = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes, **counts))
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = tlt.load_model(folder, device="cpu")
    prompts, sources, _ = pairs(model, n)
    ids = tlt.tokenize(model, prompts).ids
    sweep = partial(tlt.patch_sweep, model, prompts, "experts", over="expert", positions="decision", progress=False)

    def seconds(work: Callable[[], object]) -> float:
        work()
        began = time.process_time()
        work()
        return time.process_time() - began

    of_passes = 128 * layers * seconds(partial(plain.model, ids, use_cache=False))
    print(f"{hardware()}; {128 * layers} bare passes without the unembedding take {of_passes:.1f} s of process time")
    print("| Source | Seconds | Share of those |\n|---|---|---|")
    for name, source in {"zeros": "zeros", "pairs": sources}.items():
        of_map = seconds(partial(sweep, sources=source))
        print(f"| {name} | {of_map:.2f} | {of_map / of_passes:.3f} |")


if __name__ == "__main__":
    main()

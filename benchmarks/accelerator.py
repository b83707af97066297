"""How well each kind of work keeps a GPU busy. Without one, it counts passes and reads on a narrow model."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import shapes
import torch
import transformers
from baselines import Baseline
from counting import Counts
from patching import pairs
from timing import hardware, peak_flops, print_race, race
from torch.utils.flop_counter import FlopCounterMode

import tl_trajectory as tlt

OURS = "tl_trajectory"
GPU_TOKENS = 16384
N_NEW = 16
WORKS = ("trace", "five_shot", "heads", "neurons", "edges", "circuit", "generation")
# The prompts of a work, and the call that does it.
Work = tuple[list[tlt.Prompt], Callable[[], Any]]


@dataclass
class Works:
    """The works on one model. `scale` multiplies the number of prompts."""

    model: Any
    scale: float = 1
    batch_tokens: int | None = None

    def n(self, usual: int) -> int:
        return max(2, round(usual * self.scale))

    def _of(self, function: Callable[..., Any], prompts: list[tlt.Prompt], *args: Any, **options: Any) -> Work:
        options |= {"batch_tokens": self.batch_tokens, "progress": False}
        return prompts, partial(function, self.model, prompts, *args, **options)

    def _paired(self, function: Callable[..., Any], n: int, *args: Any, **options: Any) -> Work:
        prompts, sources, tokens = pairs(self.model, n)
        return self._of(function, prompts, *args, sources=sources, option_tokens=tokens, **options)

    def trace(self) -> Work:
        return self._of(tlt.trace, tlt.sample_prompts(limit=self.n(256)))

    def five_shot(self) -> Work:
        return self._of(tlt.trace, tlt.sample_prompts(examples=tlt.sample_prompts(), shots=5, limit=self.n(100)))

    def heads(self) -> Work:
        return self._paired(tlt.patch_sweep, self.n(16), "attention", over="head", positions="decision")

    def neurons(self) -> Work:
        return self._paired(tlt.patch_sweep, self.n(64), "mlp", over="neuron", method="gradient", audit=0)

    def edges(self) -> Work:
        return self._paired(tlt.edge_sweep, self.n(64), audit=0)

    def circuit(self) -> Work:
        prompts, sources, tokens = pairs(self.model, self.n(32))
        search = {"metric": "kl", "size": self.n(200), "n_batches": self.n(20), "test": (prompts, sources)}
        return self._of(tlt.find_circuit, prompts, sources=sources, option_tokens=tokens, **search)

    def generation(self) -> Work:
        return self._of(tlt.generate, pairs(self.model, self.n(256))[0], max_new_tokens=N_NEW)


def counted(work: Work) -> Counts:
    """The passes and reads of one call."""
    with Counts() as counts:
        work[1]()
    return counts


@dataclass
class Rivals:
    """The bare model and TransformerLens, on the prompts of a work."""

    model: Any
    bare: Any

    @cached_property
    def peak(self) -> float:
        return peak_flops(self.bare.device, self.bare.dtype)

    def _writing(self, baseline: Baseline, texts: list[str]) -> None:
        """Both write by Hugging Face's loop, which for TransformerLens passes through its hook points."""
        writer = self.bare if baseline.model is self.bare else self.model.original_model
        for _, ids, inputs in baseline.batches(texts):
            mask = inputs.get("attention_mask", torch.ones_like(ids))
            writer.generate(ids, attention_mask=mask, max_new_tokens=N_NEW, do_sample=False, pad_token_id=0)

    def time(self, name: str, work: Work, repeats: int) -> None:
        prompts, ours = work
        texts = [prompt.text for prompt in prompts]
        lengths = tlt.tokenize(self.model, prompts).attention_mask.sum(1)
        first_token = torch.zeros(1, 1, dtype=torch.long, device=self.bare.device)
        size = max(1, GPU_TOKENS // int(lengths.max()))
        bare, lens = (Baseline(own, self.model.tokenizer, first_token, True, size) for own in (self.bare, self.model))
        if name == "generation":
            rivals = {"bare": partial(self._writing, bare, texts), "TL": partial(self._writing, lens, texts)}
        else:
            rivals = {"bare": partial(bare.bare, texts), "TL": partial(lens.trace, texts)}
        ours()  # with any self-check
        with FlopCounterMode(display=False) as products:
            ours()
        for rival in rivals.values():
            rival()
        found = race({OURS: ours, **rivals}, repeats)
        theirs = "write as much" if name == "generation" else "make one pass over them"
        print_race(f"{name}: {len(prompts)} prompts; bare and TL {theirs}", found, int(lengths.sum()), "bare")
        share = products.get_total_flops() / self.peak / np.median(found[OURS].seconds)
        print(
            f"\nShare of the limit: {share:.0%} (its matrix products at the best rate, {self.peak / 1e12:.1f} TFLOP/s)"
        )


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(WORKS))
@click.option("--timed/--counted", default=torch.cuda.is_available(), help="By default timed if there is a GPU.")
@click.option("--shape", type=click.Choice(list(shapes.SHAPES)), help="By default llama-3.1-8b, or narrow for counts.")
@click.option("--scale", default=1.0, show_default=True, help="Multiplies the number of prompts.")
@click.option("--repeats", default=3, show_default=True)
@torch.no_grad()
def main(names: tuple[str, ...], timed: bool, shape: str | None, scale: float, repeats: int) -> None:
    """Time or count these works, or all, on random weights."""
    transformers.logging.disable_progress_bar()
    shape = shape or ("llama-3.1-8b" if timed else "narrow")
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix=f"{shape}-"))
    model = tlt.load_model(shapes.build(shape, Path(folder), dtype), dtype=dtype)
    tlt.check(model)
    tlt.trace(model, "a", progress=False)  # with the one-off factorisation
    print(f"{shape}, {dtype}; {hardware()}")
    works = Works(model, scale, None if timed else GPU_TOKENS)
    if timed:
        bare = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        rivals = Rivals(model, bare.to(model.cfg.device).eval())
        for name in names or WORKS:
            rivals.time(name, getattr(works, name)(), repeats)
        return
    print("\n| Work | Prompts | Passes | Tokens a pass | Reads by the host | Numbers read |\n|---|---|---|---|---|---|")
    for name in names or WORKS:
        work = getattr(works, name)()
        counts = counted(work)
        cells = (len(work[0]), len(counts.passes), np.mean(counts.passes), len(counts.reads), sum(counts.reads))
        print(f"| {name} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()

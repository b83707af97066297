"""What one prompt, a long prompt, maps, edges and generation cost, each against the plainest way to run the model."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import shapes
import torch
import transformers
from patching import pairs
from timing import Measured, hardware, print_race, race, require_agreement
from torch import Tensor

import tl_trajectory as tlt

OURS = "tl_trajectory"
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET: dict[str, Any] = {"progress": False}


@dataclass
class Costs:
    """The contests on one model. `scale` multiplies the number of prompts or tokens."""

    model: Any
    bare: Any
    scale: float
    repeats: int

    def n(self, usual: int) -> int:
        return max(2, round(usual * self.scale))

    def pairs(self, usual: int) -> tuple[list[tlt.Prompt], dict[str, Any], Tensor]:
        """Prompts, the arguments of a sweep, and the prompts' tokens."""
        prompts, sources, tokens = pairs(self.model, self.n(usual))
        options = {"sources": sources, "option_tokens": tokens, "bos": True, **QUIET}
        return prompts, options, tlt.tokenize(self.model, prompts, bos=True).ids

    def last_logits(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.bare(ids, logits_to_keep=1, use_cache=False).logits[:, -1]
        return logits

    def single(self) -> None:
        texts = {"14 tokens": "When Mary and John went to the store, John gave a drink to"}
        texts["a question"] = tlt.sample_prompts(limit=1)[0].text
        for title, text in texts.items():
            ids = tlt.tokenize(self.model, text).ids
            contestants = {OURS: partial(tlt.trace, self.model, tlt.Prompt(text, ["A", "B"], "A"), **QUIET)}
            found = race(contestants | {"run_with_cache": partial(self.model.run_with_cache, ids)}, 5 * self.repeats)
            print_race(f"One prompt, {title}", found, ids.numel(), "run_with_cache")

    def long(self) -> None:
        text = " ".join(prompt.text for prompt in tlt.sample_prompts()) * 2
        tokenizer = self.model.tokenizer
        text = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[: self.n(6000)])
        ids = tlt.tokenize(self.model, text).ids
        contestants = {
            OURS: lambda: tlt.trace(self.model, text, **QUIET).final_lead.item(),
            "bare": lambda: -self.last_logits(ids)[0].topk(2).values.diff().item(),
        }
        found = race(contestants, self.repeats)
        require_agreement("bare", found["bare"].result, found[OURS].result, 20, self.bare.dtype)
        print_race(f"One prompt of {ids.numel():,} tokens", found, ids.numel(), "bare")

    def maps(self) -> None:
        prompts, options, ids = self.pairs(32)
        sweep = partial(tlt.patch_sweep, self.model, prompts, "mlp", **options)
        contestants = {
            "bare": partial(self.last_logits, ids),
            "every MLP, exact": partial(sweep, over=None),
            "every neuron, plain gradient": partial(sweep, over="neuron", method="gradient", audit=0),
        }
        print_race(f"Maps: {len(prompts)} pairs", race(contestants, self.repeats), ids.numel(), "bare")

    def neuron_growth(self) -> None:
        with tempfile.TemporaryDirectory() as folder:

            def sweep(prompts: list[tlt.Prompt], **options: Any) -> None:
                out = Path(folder) / str(len(prompts))
                tlt.patch_sweep(self.model, prompts, "mlp", over="neuron", method="gradient", out=out, **options)

            self._growth("Every neuron, into a folder", partial(sweep, audit=0), 30)

    def sweep_growth(self) -> None:
        def sweep(prompts: list[tlt.Prompt], sources: list[str], **options: Any) -> None:
            layers = range(self.model.cfg.n_layers)
            edits = {layer: tlt.Substitute("mlp", [layer], sources, position="all") for layer in layers}
            tlt.sweep(self.model, prompts, edits, **options)

        self._growth("A sweep that substitutes each MLP", sweep, 30)

    def sweep(self) -> None:
        prompts = tlt.sample_prompts(examples=tlt.sample_prompts(), shots=5, limit=self.n(100))
        vector = torch.linspace(-1, 1, self.model.cfg.d_model)
        late = range(self.model.cfg.n_layers - 4, self.model.cfg.n_layers)
        edits = {f"{layer}, {dose}": tlt.Steer(dose * vector, [layer]) for layer in late for dose in range(1, 6)}

        def ours() -> np.ndarray:
            tried = tlt.sweep(self.model, prompts, edits, **QUIET)
            return (tried["shift"] + tried.final_metric).values.T

        def traces() -> np.ndarray:
            runs = (tlt.trace(self.model, prompts, edits=edit, keep=(), **QUIET) for edit in edits.values())
            return np.stack([run.margin.values[:, -1] for run in runs])

        found = race({"sweep": ours, "traces": traces}, self.repeats)
        require_agreement("traces", found["traces"].result, found["sweep"].result, 20, self.bare.dtype)
        n_tokens = len(edits) * int(tlt.tokenize(self.model, prompts).attention_mask.sum())
        print_race(f"{len(edits)} late edits of {len(prompts)} five-shot questions", found, n_tokens, "traces")

    def edges(self) -> None:
        self._growth("Every edge, five steps", partial(tlt.edge_sweep, self.model, audit=0), 64)

    def _growth(self, title: str, sweep: Callable[..., object], fewest: int) -> None:
        print(f"\n{title}\n\n| Pairs | Seconds | Peak MB |\n|---|---|---|")
        for usual in (fewest, 10 * fewest):
            prompts, options, _ = self.pairs(usual)
            measured = race({OURS: partial(sweep, prompts, **options)}, 1)[OURS]
            print(f"| {len(prompts)} | {measured.seconds[0]:.1f} | {measured.megabytes[0]:.0f} |", flush=True)

    def attribution(self) -> None:
        from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

        prompts, options, ids = self.pairs(64)
        source = tlt.tokenize(self.model, options["sources"][0], bos=True).ids
        answer, other = (options["option_tokens"][name] for name in prompts[0].options)

        @torch.enable_grad()
        def theirs() -> Any:
            def margin(logits: Tensor) -> Tensor:
                return logits[0, -1, answer] - logits[0, -1, other]

            return attribution_patch(self.model, source, ids[:1], margin, EdgeAttributionConfig("edge"))

        sweep = partial(tlt.edge_sweep, self.model, audit=0, **options)
        found = race({OURS: partial(sweep, prompts), "attribution_patch, one step": theirs}, self.repeats)
        first = {
            "sources": options["sources"][:1],
            "option_tokens": dict(zip(prompts[0].options, (answer, other), strict=True)),
        }
        plain = sweep(prompts[:1], method="gradient", **first).mean_shift.values
        largest = np.abs(list(found["attribution_patch, one step"].result.edge_scores.values())).max()
        require_agreement("attribution_patch", largest, np.abs(plain).max(), 10 * largest, self.bare.dtype)
        found[OURS] = Measured([seconds / len(prompts) for seconds in found[OURS].seconds], found[OURS].megabytes)
        print_race(f"Every edge, for each pair; ours five steps over {len(prompts)} pairs", found, ids.shape[1], OURS)

    def generation(self) -> None:
        texts = [prompt.text for prompt in tlt.sample_prompts("reviews")][: self.n(32)]
        tokens = tlt.tokenize(self.model, texts)
        order = tokens.attention_mask.argsort(dim=1, stable=True)  # moves the padding to the left
        ids, mask = tokens.ids.gather(1, order), tokens.attention_mask.gather(1, order)
        steer = tlt.Steer(torch.linspace(-0.1, 0.1, self.model.cfg.d_model), [self.model.cfg.n_layers // 2])
        n_new = self.n(32)
        ours = partial(tlt.generate, self.model, texts, max_new_tokens=n_new, **QUIET)
        theirs = partial(self.bare.generate, ids, attention_mask=mask, max_new_tokens=n_new, do_sample=False)
        found = race({f"{OURS}, steered": partial(ours, edits=steer), "Hugging Face": theirs}, self.repeats)
        first_tokens = found["Hugging Face"].result[:, ids.shape[1]].cpu().numpy()
        n_others = (ours(max_new_tokens=1).new_id.values[:, 0] != first_tokens).sum()
        require_agreement("Hugging Face", n_others * (self.bare.dtype.itemsize >= 4), 0, 1, self.bare.dtype)
        print_race(f"Generation: {len(texts)} prompts, {n_new} new tokens", found, len(texts) * n_new, "Hugging Face")

    def samples(self) -> None:
        questions = tlt.sample_prompts(examples=tlt.sample_prompts(), shots=5, limit=self.n(8), stratify="subject")
        texts = [prompt.text for prompt in questions]
        rows = [tlt.tokenize(self.model, text).ids for text in texts]
        n = n_new = self.n(16)
        same = {"max_new_tokens": n_new, "temperature": 1.0}
        ours = partial(tlt.generate, self.model, texts, n=n, **same, **QUIET)
        theirs = partial(self.bare.generate, num_return_sequences=n, do_sample=True, top_k=0, top_p=1.0, **same)

        def each_alone() -> None:  # so that it spends nothing on padding
            for ids in rows:
                theirs(ids, attention_mask=torch.ones_like(ids))

        found = race({OURS: ours, "Hugging Face": each_alone}, self.repeats)
        length = sum(ids.numel() for ids in rows) // len(rows)
        title = f"Samples: {n} of {n_new} tokens after each of {len(texts)} prompts of about {length} tokens"
        print_race(title, found, len(texts) * n * n_new, "Hugging Face")


WORKS = {"single": GPT2, "long": SMOL, "maps": GPT2, "neuron_growth": GPT2, "sweep_growth": GPT2, "sweep": GPT2}
WORKS |= {"attribution": GPT2, "edges": SMOL, "generation": SMOL, "samples": SMOL}


@click.command()
@click.argument("works", nargs=-1, type=click.Choice(list(WORKS)))
@click.option("--model", "name", help="A decoder; by default GPT-2 or SmolLM2-135M, as the work is usually run.")
@click.option("--shape", type=click.Choice(list(shapes.SHAPES)), help="In its place, random weights in this shape.")
@click.option("--scale", default=1.0, show_default=True, help="Multiplies the number of prompts or tokens.")
@click.option("--repeats", default=3, show_default=True)
@click.option("--dtype", default="float32", show_default=True)
@torch.no_grad()
def main(works: tuple[str, ...], name: str | None, shape: str | None, scale: float, repeats: int, dtype: str) -> None:
    """Time these works, or all."""
    transformers.logging.disable_progress_bar()
    if shape:
        folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix=f"{shape}-"))
        name = shapes.build(shape, Path(folder), dtype)
    by_model: dict[str, list[str]] = {}
    for work in works or WORKS:
        by_model.setdefault(name or WORKS[work], []).append(work)
    for own_name, own_works in by_model.items():
        model = tlt.load_model(own_name, dtype=dtype)
        bare = transformers.AutoModelForCausalLM.from_pretrained(own_name, dtype=getattr(torch, dtype))
        tlt.check(model)
        tlt.trace(model, "a", **QUIET)  # with the one-off factorisation
        print(f"\n{own_name}, {dtype}; {hardware()}; {repeats} repeats")
        for work in own_works:
            getattr(Costs(model, bare.to(model.cfg.device).eval(), scale, repeats), work)()


if __name__ == "__main__":
    main()

"""Time tl_trajectory against TransformerLens and the bare model, and show the ladder of hook overhead."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
import transformers
from baselines import Baseline, trace_names
from timing import Measured, hardware, peak_flops, print_race, race, require_agreement

import tl_trajectory as tlt
from tl_trajectory.cli import flags
from tl_trajectory.experiments import substitution

OURS, BARE, TL, TL_LAST = "tl_trajectory", "bare", "TL", "TL, last logits only"
WORKS = ("unshared", "zero-shot", "five-shot", "deletion", "substitution", "skipping", "ladder")


def texts(prompts: Sequence[tlt.Prompt]) -> list[str]:
    return [prompt.text for prompt in prompts]


def typical(prompts: Sequence[tlt.Prompt], n: int) -> list[tlt.Prompt]:
    """n prompts at evenly spaced quantiles of length. The ratios depend on length, and a few random draws would not
    stand for the data."""
    ranked, n = sorted(prompts, key=lambda prompt: len(prompt.text)), min(n, len(prompts))
    return [ranked[(2 * i + 1) * len(ranked) // (2 * n)] for i in range(n)]


def lead(scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Each prompt's margin of one option, from scores over (prompt, pass, option)."""
    is_target = np.arange(scores.shape[-1]) == target[:, None, None]
    return np.where(is_target, scores, -np.inf).max(-1) - np.where(is_target, -np.inf, scores).max(-1)


def answers(prompts: Sequence[tlt.Prompt]) -> np.ndarray:
    return np.array([prompt.options.index(str(prompt.answer)) for prompt in prompts])


@dataclass
class Bench:
    """The contestants. `ragged` are at their best batch size for unequal prompts, and `even` for equal ones."""

    model: Any
    ragged: dict[str, Baseline]
    even: dict[str, Baseline]
    scale: float
    repeats: int

    def tokens(self, prompts: Sequence[tlt.Prompt]) -> int:
        return int(tlt.tokenize(self.model, prompts).attention_mask.sum())

    def final_scores(self, prompts: Sequence[tlt.Prompt], **options: Any) -> np.ndarray:
        return tlt.trace(self.model, prompts, progress=False, **options).score.values[:, -1]

    def contest(self, contestants: dict[str, Callable[[], Any]]) -> dict[str, Measured]:
        found = race(contestants, self.repeats)
        for name, item in found.items():
            require_agreement(name, item.result, next(iter(found.values())).result, self.scale, self.model.cfg.dtype)
        return found

    def trace(self, title: str, prompts: Sequence[tlt.Prompt], rivals: Sequence[str] = (BARE, TL, TL_LAST)) -> float:
        theirs = {
            name: partial(self.ragged[name].bare if name == BARE else self.ragged[name].trace, texts(prompts))
            for name in rivals
        }
        found = self.contest({OURS: partial(self.final_scores, prompts), **theirs})
        print_race(f"Trace, {title}: {len(prompts)} prompts", found, self.tokens(prompts), OURS)
        return float(np.median(found[OURS].seconds))

    def share_of_limit(self, prompts: Sequence[tlt.Prompt], seconds: float) -> None:
        rows = [tuple(row) for row in self.ragged[BARE].tokenizer(texts(prompts)).input_ids]
        distinct = len({row[:n] for row in rows for n in range(1, len(row) + 1)})
        bare = self.ragged[BARE].model
        embeddings = {
            id(m.weight)
            for m in bare.modules()
            if isinstance(m, torch.nn.Embedding) or m is bare.get_output_embeddings()
        }
        weights = sum(p.numel() for p in bare.parameters() if p.ndim > 1 and id(p) not in embeddings)
        peak = peak_flops(bare.device, bare.dtype)
        print(f"\nShare of the machine's limit: {2 * weights * distinct / peak / seconds:.0%} ", end="")
        print(
            f"({distinct} distinct tokens, {weights / 1e6:.0f}M weights in the blocks, peak {peak / 1e9:.0f} GFLOP/s)"
        )

    def deletion(self, prompts: Sequence[tlt.Prompt]) -> None:
        spans, rows, target = list(prompts[0].spans)[:-1], np.arange(len(prompts)), answers(prompts)

        def theirs(name: str) -> np.ndarray:
            scores = self.ragged[name].deletions(prompts, spans)
            rival = np.where(np.arange(scores.shape[-1]) == target[:, None], -np.inf, scores[:, 0]).argmax(1)
            margin = scores[rows, :, target] - scores[rows, :, rival]
            return margin[:, :1] - margin[:, 1:]

        ours = {OURS: lambda: tlt.span_effects(self.model, prompts, spans, progress=False).effect.values}
        found = self.contest(ours | {name: partial(theirs, name) for name in (TL, TL_LAST)})
        title = f"Deleting each of {len(spans)} spans: {len(prompts)} prompts"
        print_race(title, found, self.tokens(prompts) * (len(spans) + 1), OURS)

    def substitution(self, targets: Sequence[tlt.Prompt], sources: Sequence[tlt.Prompt]) -> None:
        """Sources are recorded once however many targets follow, so their time is shown apart."""
        n_layers, run, passes = self.model.cfg.n_layers, substitution._Passes.run, list[float]()
        layers = range(n_layers * 2 // 3, n_layers)
        names = [f"blocks.{layer}.hook_mlp_out" for layer in layers]

        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = run(*args)
            passes.extend([] if args[2] else [time.perf_counter() - began])
            return result

        def ours() -> np.ndarray:
            with mock.patch.object(substitution._Passes, "run", timed):
                return tlt.substitution_sweep(
                    self.model, "mlp", layers, targets=targets, sources=sources, progress=False
                ).live_shift.values

        def theirs(name: str) -> np.ndarray:
            margin = lead(self.even[name].substitutions(texts(targets), recorded.result, names), answers(targets))
            return margin[:, 1:] - margin[:, :1]

        recorded = race({"": partial(self.ragged[TL_LAST].record, texts(sources), names)}, 1)[""]
        found = self.contest({OURS: ours} | {name: partial(theirs, name) for name in (TL, TL_LAST)})
        found[OURS].seconds = list(np.subtract(found[OURS].seconds, passes))
        title = f"Live substitution: {len(targets)} targets, {len(sources)} sources each"
        print_race(title, found, self.tokens(targets) * (len(sources) + 1), OURS)
        print(f"\nLeft out above, recording the sources: {np.median(passes):.1f} s; TL {recorded.seconds[0]:.1f} s")

    def skipping(self, prompts: Sequence[tlt.Prompt]) -> None:
        def theirs(name: str) -> np.ndarray:
            scores = self.ragged[name].skips(texts(prompts), 4)
            margin = lead(scores, scores[:, 0].argmax(-1))
            return margin[:, 1:] - margin[:, :1]

        ours = {OURS: lambda: tlt.skip_sweep(self.model, prompts, 4, progress=False).choice_shift.values}
        found = self.contest(ours | {name: partial(theirs, name) for name in (TL, TL_LAST)})
        tokens = self.tokens(prompts) * (self.model.cfg.n_layers - 2)
        print_race(f"Skipping every window of 4 blocks: {len(prompts)} prompts", found, tokens, OURS)

    def ladder(self, prompts: Sequence[tlt.Prompt]) -> None:
        lens, given, middle = self.ragged[TL_LAST], texts(prompts), self.model.cfg.n_layers // 2
        idle, name = (
            [(name, lambda x, hook: None) for name in trace_names(self.model)],
            f"blocks.{middle}.hook_resid_post",
        )
        same = {
            BARE: partial(self.ragged[BARE].bare, given),
            "TransformerLens, no hooks": partial(lens.hooked, given),
            f"TransformerLens, {len(idle)} idle hooks": partial(lens.hooked, given, lambda rows: idle),
            "TransformerLens, full run_with_cache": partial(self.ragged[TL].cached, given, None),
            "trace, plain layout": partial(self.final_scores, prompts, layout="plain", batch_size=lens.batch_size),
            "trace": partial(self.final_scores, prompts),
            "trace, Hook at the decision": partial(
                self.final_scores, prompts, edits=tlt.Hook(name, lambda x, hook: x, position="decision")
            ),
            "trace, Hook on whole rows": partial(self.final_scores, prompts, edits=tlt.Hook(name, lambda x, hook: x)),
        }
        edits = [tlt.SkipBlocks([middle]), tlt.Ablate("mlp", [middle]), tlt.Substitute("mlp", [middle], prompts[0])]
        edits += [tlt.DeleteSpan("option_A"), tlt.MaskSpan("option_A")]
        edited = {f"trace, {type(edit).__name__}": partial(self.final_scores, prompts, edits=edit) for edit in edits}
        found = race(same | edited, self.repeats)
        for contestant in same:
            require_agreement(
                contestant, found[contestant].result, found[BARE].result, self.scale, self.model.cfg.dtype
            )
        print_race(f"The ladder of overhead: {len(prompts)} prompts", found, self.tokens(prompts), BARE)


def at_best_size(baselines: dict[str, Baseline], pilot: list[str], sizes: list[int], kind: str) -> dict[str, Baseline]:
    """Each baseline at the batch size at which a pilot ran fastest."""
    best = {}
    for name, baseline in baselines.items():
        sized = {str(size): replace(baseline, batch_size=size) for size in sizes}
        found = race({size: partial(b.bare if name == BARE else b.hooked, pilot) for size, b in sized.items()}, 1)
        best[name] = sized[min(found, key=lambda size: found[size].seconds)]
        print(
            f"Batch size of {name} on {kind}: "
            + ", ".join(f"{size} takes {item.seconds[0]:.2f} s" for size, item in found.items())
        )
    return best


@click.command()
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, help="A decoder.")
@click.option("--data", help="Multiple-choice questions, such as MMLU's test folder; by default the built-in ones.")
@click.option("--examples", help="Few-shot examples, such as MMLU's dev folder; by default from the data.")
@click.option("--only", multiple=True, type=click.Choice(WORKS), help="Run only this; repeat.")
@click.option("--size", default=1, show_default=True, help="Multiplies the number of prompts; try 20 on a GPU.")
@click.option(
    "--batch-sizes", default="1,4,8", callback=flags.integers, show_default=True, help="Tried for the baselines."
)
@click.option("--repeats", default=3, show_default=True)
@click.option("--dtype", default="float32", show_default=True)
@torch.no_grad()
def main(
    name: str,
    data: str | None,
    examples: str | None,
    only: tuple[str, ...],
    size: int,
    batch_sizes: list[int],
    repeats: int,
    dtype: str,
) -> None:
    """Time the contestants in turn on the same weights, check that they agree, and print the ratios."""
    read = partial(tlt.read_prompts, data) if data else tlt.sample_prompts
    everything = [prompt for prompt in read() if prompt.answer]
    usual = np.bincount([len(prompt.options) for prompt in everything]).argmax()
    pool = [prompt for prompt in everything if len(prompt.options) == usual]

    transformers.logging.disable_progress_bar()
    model, tokenizer = tlt.load_model(name, dtype=dtype), transformers.AutoTokenizer.from_pretrained(name)
    bare = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(model.cfg.device).eval()
    )
    run = tlt.trace(model, typical(pool, 4), progress=False)  # with the one-off self-check and factorisation
    print(f"{name}, {dtype}, layout {run.attrs['layout']}; {hardware()}; {repeats} repeats\n")
    baselines = {BARE: Baseline.of(bare, tokenizer, run, True), TL: Baseline.of(model, tokenizer, run, False)}
    baselines[TL_LAST] = Baseline.of(model, tokenizer, run, True)
    baselines[BARE].bare(texts(typical(pool, 2)))
    ragged = at_best_size(baselines, texts(typical(pool, 2 * max(batch_sizes))), batch_sizes, "unequal prompts")
    lenses = {name: baselines[name] for name in (TL, TL_LAST)}
    wanted = only or WORKS
    even = (
        at_best_size(lenses, texts(typical(pool, 1)) * max(batch_sizes), batch_sizes, "equal prompts")
        if "substitution" in wanted
        else {}
    )
    bench = Bench(model, ragged, even, float(abs(run.score).max()), repeats)

    def unshared() -> None:
        bare_questions = [prompt for prompt in read(template=tlt.Template("", "")) if len(prompt.options) == usual]
        firsts = {tokenizer.encode(prompt.text, add_special_tokens=False)[0]: prompt for prompt in bare_questions}
        bench.trace("no shared prefix", typical(list(firsts.values()), 20 * size), [BARE])

    def zero_shot() -> None:
        prompts = typical(pool, 32 * size)
        bench.share_of_limit(prompts, bench.trace("zero-shot", prompts))

    def five_shot() -> None:
        subjects: dict[Any, list[tlt.Prompt]] = {}
        for prompt in read(examples=examples or pool):
            if len(prompt.options) == usual:
                subjects.setdefault(prompt.meta.get("subject"), []).append(prompt)
        chosen = typical([typical(group, 1)[0] for group in subjects.values()], size)
        bench.trace("five-shot", [p for one in chosen for p in typical(subjects[one.meta.get("subject")], 12)])

    works: dict[str, Callable[[], Any]] = {
        "unshared": unshared,
        "zero-shot": zero_shot,
        "five-shot": five_shot,
        "deletion": lambda: bench.deletion(typical(pool, 6 * size)),
        "substitution": lambda: bench.substitution(typical(pool, 3 * size), typical(pool, 32)),
        "skipping": lambda: bench.skipping(typical(pool, 3 * size)),
        "ladder": lambda: bench.ladder(typical(pool, 10 * size)),
    }
    for work in wanted:
        works[work]()


if __name__ == "__main__":
    main()

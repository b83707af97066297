"""Time tl_trajectory against TransformerLens and the bare model, and show the ladder of hook overhead."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import shapes
import torch
import transformers
from baselines import Baseline, trace_names
from timing import Measured, hardware, peak_flops, print_race, race, require_agreement

import tl_trajectory as tlt
from tl_trajectory.cli import flags
from tl_trajectory.experiments.patching import substituting

OURS = "tl_trajectory"
BARE = "bare"
TL = "TL"
TL_LAST = "TL, last logits only"
Work = Callable[[Baseline], Any]
WORKS = (
    "unshared",
    "zero-shot",
    "five-shot",
    "deletion",
    "substitution",
    "substitution-150",
    "skipping",
    "window",
    "ladder",
)


def texts(prompts: Sequence[tlt.Prompt]) -> list[str]:
    return [prompt.text for prompt in prompts]


def typical(prompts: Sequence[tlt.Prompt], n: int) -> list[tlt.Prompt]:
    """n prompts at evenly spaced quantiles of length. The ratios depend on length, and a few random draws would not
    stand for the data."""
    ranked = sorted(prompts, key=lambda prompt: len(prompt.text))
    n = min(n, len(prompts))
    return [ranked[(2 * i + 1) * len(ranked) // (2 * n)] for i in range(n)]


def lead(scores: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Each prompt's margin of one option, from scores over (prompt, pass, option)."""
    is_target = np.arange(scores.shape[-1]) == target[:, None, None]
    return np.where(is_target, scores, -np.inf).max(-1) - np.where(is_target, -np.inf, scores).max(-1)


def answers(prompts: Sequence[tlt.Prompt]) -> np.ndarray:
    return np.array([prompt.options.index(str(prompt.answer)) for prompt in prompts])


@dataclass
class Bench:
    """The contests. Each baseline gets the batch size that is best for it on that very work."""

    model: Any
    baselines: dict[str, Baseline]
    batch_sizes: list[int]
    scale: float
    repeats: int

    def tokens(self, prompts: Sequence[tlt.Prompt]) -> int:
        return int(tlt.tokenize(self.model, prompts).attention_mask.sum())

    def final_scores(self, prompts: Sequence[tlt.Prompt], **options: Any) -> np.ndarray:
        return tlt.trace(self.model, prompts, progress=False, **options).score.values[:, -1]

    def fastest(self, name: str, work: Work, repeats: int = 1) -> tuple[Baseline, Measured]:
        """A baseline at its best batch size, and its time there. Sizes rise for as long as that helps."""
        tried: list[tuple[Baseline, Measured]] = []
        for size in sorted(self.batch_sizes):
            baseline = replace(self.baselines[name], batch_size=size)
            tried.append((baseline, race({name: partial(work, baseline)}, repeats)[name]))
            if len(tried) > 1 and min(tried[-1][1].seconds) > min(tried[-2][1].seconds):
                break
        return min(tried, key=lambda pair: min(pair[1].seconds))

    def contest(
        self, ours: Callable[[], Any], rivals: Sequence[str], work: Work, pilot: Work | None = None
    ) -> dict[str, Measured]:
        """Race and compare. Where the work is many passes of one shape, `pilot` is one of them, for the batch size."""
        contestants = {OURS: ours}
        begun = {}
        for name in rivals:
            baseline, first = self.fastest(name, pilot, 3) if pilot else self.fastest(name, work)
            label = f"{name} (batch {baseline.batch_size})"
            contestants[label] = partial(work, baseline)
            begun |= {} if pilot else {label: first}
        found = race(contestants, self.repeats, begun)
        for name, item in found.items():
            require_agreement(name, item.result, found[OURS].result, self.scale, self.model.cfg.dtype)
        return found

    def trace(self, title: str, prompts: Sequence[tlt.Prompt], rivals: Sequence[str] = (BARE, TL, TL_LAST)) -> float:
        def theirs(baseline: Baseline) -> np.ndarray:
            return (baseline.trace if baseline.model is self.model else baseline.bare)(texts(prompts))

        found = self.contest(partial(self.final_scores, prompts), rivals, theirs)
        print_race(f"Trace, {title}: {len(prompts)} prompts", found, self.tokens(prompts), OURS)
        return float(np.median(found[OURS].seconds))

    def share_of_limit(self, prompts: Sequence[tlt.Prompt], seconds: float) -> None:
        rows = [tuple(row) for row in self.baselines[BARE].tokenizer(texts(prompts)).input_ids]
        distinct = len({row[:n] for row in rows for n in range(1, len(row) + 1)})
        bare = self.baselines[BARE].model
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
        spans = list(prompts[0].spans)[:-1]
        rows = np.arange(len(prompts))
        target = answers(prompts)

        def theirs(baseline: Baseline) -> np.ndarray:
            scores = baseline.deletions(prompts, spans)
            rival = np.where(np.arange(scores.shape[-1]) == target[:, None], -np.inf, scores[:, 0]).argmax(1)
            margin = scores[rows, :, target] - scores[rows, :, rival]
            return margin[:, :1] - margin[:, 1:]

        ours = partial(tlt.span_effects, self.model, prompts, spans, progress=False)
        found = self.contest(lambda: ours().effect.values, (TL, TL_LAST), theirs)
        title = f"Deleting each of {len(spans)} spans: {len(prompts)} prompts"
        print_race(title, found, self.tokens(prompts) * (len(spans) + 1), OURS)

    def substitution(
        self, targets: Sequence[tlt.Prompt], sources: Sequence[tlt.Prompt], rivals: Sequence[str] = (TL, TL_LAST)
    ) -> None:
        """Sources are recorded once however many targets follow, so their time is shown apart."""
        n_layers = self.model.cfg.n_layers
        source_run = vars(substituting.Substituter)["_source_run"]
        record_sources = source_run.func
        passes: list[float] = []
        layers = range(n_layers * 2 // 3, n_layers)
        names = [f"blocks.{layer}.hook_mlp_out" for layer in layers]

        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = record_sources(*args)
            passes.append(time.perf_counter() - began)
            return result

        def ours() -> np.ndarray:
            with mock.patch.object(source_run, "func", timed):
                return tlt.substitution_sweep(
                    self.model, "mlp", layers, targets=targets, sources=sources, progress=False
                ).live_shift.values

        def theirs(baseline: Baseline) -> np.ndarray:
            margin = lead(baseline.substitutions(texts(targets), recorded.result, names), answers(targets))
            return margin[:, 1:] - margin[:, :1]

        copies = texts(typical(targets, 1)) * min(len(sources), max(self.batch_sizes))
        recorded = race({"": partial(self.baselines[TL_LAST].record, texts(sources), names)}, 1)[""]
        found = self.contest(ours, rivals, theirs, lambda b: b.hooked(copies))
        found[OURS].seconds = list(np.subtract(found[OURS].seconds, passes))
        title = f"Live substitution: {len(targets)} targets, {len(sources)} sources each"
        print_race(title, found, self.tokens(targets) * (len(sources) + 1), OURS)
        print(f"\nLeft out above, recording the sources: {np.median(passes):.1f} s; TL {recorded.seconds[0]:.1f} s")

    def skipping(self, prompts: Sequence[tlt.Prompt]) -> None:
        def theirs(baseline: Baseline) -> np.ndarray:
            scores = baseline.skips(texts(prompts), 4)
            margin = lead(scores, scores[:, 0].argmax(-1))
            return margin[:, 1:] - margin[:, :1]

        ours = partial(tlt.skip_sweep, self.model, prompts, 4, progress=False)
        found = self.contest(
            lambda: ours().choice_shift.values, (TL, TL_LAST), theirs, lambda b: b.hooked(texts(prompts))
        )
        tokens = self.tokens(prompts) * (self.model.cfg.n_layers - 2)
        print_race(f"Skipping every window of 4 blocks: {len(prompts)} prompts", found, tokens, OURS)

    def window(self, prompts: Sequence[tlt.Prompt], dtype: str) -> None:
        """A Gemma 3 shape, on prompts beyond its sliding window, against its own plain layout."""
        with tempfile.TemporaryDirectory() as folder:
            model = tlt.load_model(
                shapes.build("gemma-3-270m", Path(folder), dtype, self.baselines[BARE].tokenizer), dtype=dtype
            )
            lengths = tlt.tokenize(model, prompts).attention_mask.sum(1)

            def final_scores(**options: Any) -> np.ndarray:
                return tlt.trace(model, prompts, progress=False, **options).score.values[:, -1]

            final_scores()
            plain = {
                f"plain layout (batch {size})": partial(final_scores, layout="plain", batch_size=size)
                for size in (1, 2)
            }
            found = race({OURS: final_scores} | plain, self.repeats)
        for name, item in found.items():
            require_agreement(name, item.result, found[OURS].result, float(abs(item.result).max()), model.cfg.dtype)
        title = f"Trace, Gemma 3 shape: {len(prompts)} prompts of {lengths.min()} to {lengths.max()} tokens"
        print_race(title, found, int(lengths.sum()), OURS)

    def ladder(self, prompts: Sequence[tlt.Prompt]) -> None:
        given = texts(prompts)
        middle = self.model.cfg.n_layers // 2
        bare = self.fastest(BARE, lambda b: b.bare(given))[0]
        lens = self.fastest(TL_LAST, lambda b: b.hooked(given))[0]
        idle = [(name, lambda x, hook: None) for name in trace_names(self.model)]
        name = f"blocks.{middle}.hook_resid_post"
        same = {
            BARE: partial(bare.bare, given),
            "TransformerLens, no hooks": partial(lens.hooked, given),
            f"TransformerLens, {len(idle)} idle hooks": partial(lens.hooked, given, lambda rows: idle),
            "TransformerLens, full run_with_cache": partial(replace(lens, last_only=False).cached, given, None),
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


@click.command()
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, help="A decoder.")
@click.option("--shape", type=click.Choice(list(shapes.SHAPES)), help="In its place, random weights in this shape.")
@click.option("--layers", type=int, help="Give the shape only this many blocks.")
@click.option("--data", help="Multiple-choice questions, such as MMLU's test folder; by default the built-in ones.")
@click.option("--examples", help="Few-shot examples, such as MMLU's dev folder; by default from the data.")
@click.option("--only", multiple=True, type=click.Choice(WORKS), help="Run only this; repeat.")
@click.option("--size", default=1, show_default=True, help="Multiplies the number of prompts; try 20 on a GPU.")
@click.option(
    "--batch-sizes", default="1,4,8,16,32", type=flags.integers, show_default=True, help="Tried for the baselines."
)
@click.option("--repeats", default=3, show_default=True)
@click.option("--dtype", default="float32", show_default=True)
@torch.no_grad()
def main(
    name: str,
    shape: str | None,
    layers: int | None,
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
    if shape:
        folder = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix=f"{shape}-"))
        name = shapes.build(shape, Path(folder), dtype, **({"num_hidden_layers": layers} if layers else {}))
    model = tlt.load_model(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    bare = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(model.cfg.device).eval()
    )
    run = tlt.trace(model, typical(pool, 4), progress=False)  # with the one-off self-check and factorisation
    print(f"{name}, {dtype}, layout {run.attrs['layout']}; {hardware()}; {repeats} repeats")
    baselines = {BARE: Baseline.of(bare, tokenizer, run, True), TL: Baseline.of(model, tokenizer, run, False)}
    baselines[TL_LAST] = Baseline.of(model, tokenizer, run, True)
    baselines[BARE].bare(texts(typical(pool, 2)))
    bench = Bench(model, baselines, batch_sizes, float(abs(run.score).max()), repeats)

    def unshared() -> None:
        bare_questions = [prompt for prompt in read(template=tlt.Template("", "")) if len(prompt.options) == usual]
        firsts = {tokenizer.encode(prompt.text, add_special_tokens=False)[0]: prompt for prompt in bare_questions}
        bench.trace("no shared prefix", typical(list(firsts.values()), 20 * size), [BARE])

    def zero_shot() -> None:
        prompts = typical(pool, 32 * size)
        bench.share_of_limit(prompts, bench.trace("zero-shot", prompts))

    def five_shot(fewest_tokens: int = 0) -> list[tlt.Prompt]:
        """Twelve prompts from each of some typical subjects."""
        subjects: dict[Any, list[tlt.Prompt]] = {}
        for prompt in read(examples=examples or pool):
            if len(prompt.options) == usual:
                subjects.setdefault(prompt.meta.get("subject"), []).append(prompt)
        shortest = {subject: min(group, key=lambda prompt: len(prompt.text)) for subject, group in subjects.items()}
        long_enough = [subject for subject in subjects if bench.tokens([shortest[subject]]) > fewest_tokens]
        chosen = typical([typical(subjects[subject], 1)[0] for subject in long_enough or subjects], size)
        return [prompt for one in chosen for prompt in typical(subjects[one.meta.get("subject")], 12)]

    works: dict[str, Callable[[], Any]] = {
        "unshared": unshared,
        "zero-shot": zero_shot,
        "five-shot": lambda: bench.trace("five-shot", five_shot()),
        "deletion": lambda: bench.deletion(typical(pool, 16 * size)),
        "substitution": lambda: bench.substitution(typical(pool, 8 * size), typical(pool, 32)),
        "substitution-150": lambda: bench.substitution(typical(pool, 8 * size), typical(pool, 150), [TL]),
        "window": lambda: bench.window(five_shot(512), dtype),
        "skipping": lambda: bench.skipping(typical(pool, 4 * size)),
        "ladder": lambda: bench.ladder(typical(pool, 10 * size)),
    }
    for work in only or WORKS:
        works[work]()


if __name__ == "__main__":
    main()

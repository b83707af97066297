"""Time whole answers against lm-evaluation-harness, and reasoning steps against a bare pass for each cut."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import shapes
import torch
import transformers
from baselines import Baseline
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from timing import hardware, print_race, race, require_agreement

import tl_trajectory as tlt
from tl_trajectory.cli import flags

OURS = "tl_trajectory"
model_option = click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
data_option = click.option("--data", help="Questions, such as ARC-Easy's; by default the built-in ones.")
sizes_option = click.option("--batch-sizes", default="1,8,32", type=flags.integers, show_default=True)
repeats_option = click.option("--repeats", default=3, show_default=True)


@click.group()
def main() -> None:
    """Benchmarks of whole answers and of chains of thought."""
    torch.set_grad_enabled(False)


def harness_scores(harness: HFLM, batch_size: int, prompts: Sequence[tlt.Prompt]) -> np.ndarray:
    harness.batch_size_per_gpu = batch_size
    requests = [Instance("loglikelihood", {}, (p.text, f" {choice}"), 0) for p in prompts for choice in p.choices]
    return np.array(harness.loglikelihood(requests, disable_tqdm=True))[:, 0]


@main.command()
@model_option
@data_option
@sizes_option
@repeats_option
@click.option("--shots", default=0, show_default=True)
@click.option("--questions", default=40, show_default=True)
def whole(name: str, data: str | None, batch_sizes: list[int], repeats: int, shots: int, questions: int) -> None:
    """All layers and the decomposition, against the harness's last layer."""
    pool = (partial(tlt.read_prompts, data) if data else tlt.sample_prompts)(score_by="texts")
    prompts = [prompt.with_examples(pool[questions : questions + shots]) for prompt in pool[:questions]]
    model = tlt.load_model(name)
    harness = HFLM(name, device=str(model.cfg.device), dtype="float32")

    def ours(some: Sequence[tlt.Prompt]) -> np.ndarray:
        run = tlt.trace(model, some, progress=False)
        tlt.decompose(run)
        final: np.ndarray = run.score.values[:, -1]
        return final[~np.isnan(final)]

    ours(pool[:1])
    harness_scores(harness, 1, pool[:1])
    rivals = {f"lm-eval (batch {size})": partial(harness_scores, harness, size, prompts) for size in batch_sizes}
    found = race({OURS: partial(ours, prompts)} | rivals, repeats)
    for contestant, item in found.items():
        require_agreement(contestant, item.result, found[OURS].result, 10, torch.float32)
    n_tokens = int(tlt.tokenize(model, prompts).attention_mask.sum())
    print_race(f"{name}; {hardware()}. {len(prompts)} questions, {shots}-shot", found, n_tokens, OURS)


@main.command()
@model_option
@data_option
@sizes_option
@repeats_option
@click.option("--chains", default=3, show_default=True)
def steps(name: str, data: str | None, batch_sizes: list[int], repeats: int, chains: int) -> None:
    """Chains of ten sentences, made of the built-in questions."""
    prompts = (partial(tlt.read_prompts, data) if data else tlt.sample_prompts)()
    prompts = [prompt for prompt in prompts if len(prompt.options) == 4][:chains]
    sentences = [own.text.split("\n")[0].removeprefix("Question: ") for own in tlt.sample_prompts(score_by="texts")]
    sentences = [sentence for sentence in sentences if sentence.endswith("?") and "." not in sentence]
    reasoning = [" ".join(sentences[number : number + 10]) for number in range(len(prompts))]
    model = tlt.load_model(name)
    run = tlt.trace_steps(model, prompts, reasoning, progress=False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(model.cfg.device).eval()
    contestants = {OURS: lambda: tlt.trace_steps(model, prompts, reasoning, progress=False).score.values[:, -1]}
    for size in batch_sizes:
        bare = Baseline.of(plain, transformers.AutoTokenizer.from_pretrained(name), run, True)
        bare.batch_size = size
        contestants[f"bare (batch {size})"] = partial(bare.bare, list(run.text.values))
    found = race(contestants, repeats)
    for contestant, item in found.items():
        require_agreement(contestant, item.result, found[OURS].result, float(abs(run.score).max()), torch.float32)
    print_race(
        f"{name}; {hardware()}. {run.sizes['prompt']} cuts of {chains} chains", found, int(run.n_tokens.sum()), OURS
    )


@main.command()
@click.option("--lengths", default="10,100", type=flags.integers, show_default=True)
def memory(lengths: list[int]) -> None:
    """Peak memory for answers of growing length, with a vocabulary of 262,144."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6, "head_dim": 16}
    with tempfile.TemporaryDirectory() as folder:
        model = tlt.load_model(shapes.build("gemma-3-270m", Path(folder), "float32", **sizes))
        tlt.trace(model, "a", keep=())
        print("| Tokens in each of 4 answers | Peak MB | All logits would take, MB |\n|---|---|---|")
        for length in lengths:
            prompt = tlt.Prompt.cloze("a", [character * (length - 1) for character in "\x01\x02\x03\x04"])
            measured = race({OURS: partial(tlt.trace, model, prompt, keep=(), progress=False)}, 1)[OURS]
            n_logits = int(measured.result.choice_tokens.sum()) * 13 * model.cfg.d_vocab
            print(f"| {length} | {measured.megabytes[0]:.0f} | {4 * n_logits / 1e6:.0f} |")


if __name__ == "__main__":
    main()

"""fit_lens against the plain lens, and against the tuned-lens recipe with several times as long to train."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from timing import hardware

import tl_trajectory as tlt

ROW = 128


def rows_of(tokenizer: Any, path: Path, n_tokens: int) -> torch.Tensor:
    ids = tokenizer(path.read_text("utf-8"), add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(ids[: min(n_tokens, len(ids)) // ROW * ROW]).reshape(-1, ROW)


class Plain:
    """The Hugging Face model, with translators as the tuned-lens package applies them."""

    def __init__(self, name: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        norms = [module for module in self.model.base_model.children() if "Norm" in type(module).__name__]
        self.head = torch.nn.Sequential(norms[-1], self.model.get_output_embeddings())

    def run(self, rows: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Each block's input, and the final log-probabilities, without each row's first token."""
        output = self.model(rows, output_hidden_states=True)
        return [stream[:, 1:] for stream in output.hidden_states[:-1]], output.logits[:, 1:].log_softmax(-1)

    def kl(self, stream: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, final: torch.Tensor) -> torch.Tensor:
        lens = self.head(stream + stream @ weight.T + bias).log_softmax(-1)
        return (final.exp() * (final - lens)).sum(-1).mean()

    def held_out(self, rows: torch.Tensor, weights: Any, biases: Any) -> np.ndarray:
        """After each block but the last."""
        by_row = []
        with torch.no_grad():
            for streams, final in (self.run(row[None]) for row in rows):
                by_row.append([self.kl(*own, final) for own in zip(streams[1:], weights[1:], biases[1:], strict=True)])
        return np.mean(by_row, 0)


def recipe(plain: Plain, rows: torch.Tensor, shape: torch.Size, seconds: float) -> tuple[Any, Any, int]:
    """From the identity: SGD with Nesterov momentum 0.9, clipped gradients, and a rate that falls from 0.1 to 0."""
    weights = [torch.zeros(shape[1:], requires_grad=True) for _ in range(shape[0])]
    biases = [torch.zeros(shape[1], requires_grad=True) for _ in range(shape[0])]
    optimizer = torch.optim.SGD([*weights, *biases], 0.1, 0.9, weight_decay=1e-3, nesterov=True)
    generator = torch.Generator().manual_seed(0)
    began = time.perf_counter()
    n_steps = 0
    while (used := (time.perf_counter() - began) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - used)
        streams, final = plain.run(rows[torch.randperm(len(rows), generator=generator)[:1]])
        for stream, weight, bias in zip(streams, weights, biases, strict=True):
            plain.kl(stream, weight, bias, final).backward()
        torch.nn.utils.clip_grad_norm_([*weights, *biases], 1)
        optimizer.step()
        optimizer.zero_grad()
        n_steps += 1
    return weights, biases, n_steps


@click.command()
@click.argument("train", type=Path)
@click.argument("test", type=Path)
@click.option("--model", "name", default="openai-community/gpt2", show_default=True, help="A decoder.")
@click.option("--tokens", default=16_384, show_default=True)
@click.option("--test-tokens", default=1024, show_default=True)
@click.option("--steps", default=16, show_default=True, help="For the refined lens; 0 for none.")
@click.option("--longer", default=5.0, show_default=True, help="The recipe's time, over that of fit_lens.")
def main(train: Path, test: Path, name: str, tokens: int, test_tokens: int, steps: int, longer: float) -> None:
    """TRAIN and TEST are text files. Every lens is scored by the same code, on the Hugging Face model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    trained = rows_of(tokenizer, train, tokens)
    tested = rows_of(tokenizer, test, test_tokens)
    texts = {"texts": tokenizer.decode(trained.flatten()), "test": tokenizer.decode(tested.flatten())}
    model = tlt.load_model(name)
    plain = Plain(name)
    tlt.check(model)
    print(f"{name}; {hardware()}\n\n| Lens | Seconds | Mean KL | After each block |\n|---|---|---|---|")

    def show(title: str, seconds: float, weights: Any, biases: Any) -> None:
        kl = plain.held_out(tested, weights, biases)
        print(f"| {title} | {seconds:.0f} | {kl.mean():.2f} | {' '.join(f'{own:.2f}' for own in kl)} |", flush=True)

    seconds = {}
    for n_steps in dict.fromkeys((0, steps)):
        began = time.perf_counter()
        lens = tlt.fit_lens(model, **texts, steps=n_steps, progress=False)
        seconds[n_steps] = time.perf_counter() - began
        show(f"fit_lens, {n_steps} steps", seconds[n_steps], lens.weights, lens.biases)
    show("plain", 0, 0 * lens.weights, 0 * lens.biases)
    weights, biases, n_steps = recipe(plain, trained, lens.weights.shape, longer * seconds[0])
    show(f"tuned-lens recipe, {n_steps} steps", longer * seconds[0], weights, biases)


if __name__ == "__main__":
    main()

"""The same work as a careful user writes it, on plain Hugging Face and on TransformerLens."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tl_trajectory as tlt

Hooks = list[tuple[str, Callable[..., Any]]]


@dataclass
class Baseline:
    """A model, a batch size, and whether only the last position is unembedded."""

    model: Any
    tokenizer: Any
    groups: Tensor  # (option, token)
    last_only: bool
    batch_size: int = 1

    @classmethod
    def of(cls, model: Any, tokenizer: Any, run: Any, last_only: bool) -> "Baseline":
        groups = list(json.loads(run.attrs["option_tokens"]).values())
        size = max(map(len, groups))
        table = torch.tensor([(group * size)[:size] for group in groups], device=next(model.parameters()).device)
        return cls(model, tokenizer, table, last_only)

    def batches(self, texts: Sequence[str]) -> Iterator[tuple[list[int], Tensor, dict[str, Any]]]:
        """Sorted by length and padded on the left, with no mask where none is needed."""
        rows = self.tokenizer(list(texts)).input_ids
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
        for start in range(0, len(rows), self.batch_size):
            chosen = order[start : start + self.batch_size]
            width = len(rows[chosen[-1]])
            inputs = dict[str, Any](use_cache=False)
            ids = torch.tensor([[0] * (width - len(rows[i])) + rows[i] for i in chosen], device=self.groups.device)
            if len(rows[chosen[0]]) < width:
                mask = torch.tensor([[j >= width - len(rows[i]) for j in range(width)] for i in chosen]).to(ids)
                inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
            yield chosen, ids, inputs | ({"logits_to_keep": 1} if self.last_only else {})

    def scores(self, texts: Sequence[str], forward: Callable[..., Tensor]) -> np.ndarray:
        """Final option scores; `forward(rows, ids, **inputs)` gives a batch's logits."""
        found = np.empty((len(texts), len(self.groups)))
        for rows, ids, inputs in self.batches(texts):
            found[rows] = forward(rows, ids, **inputs)[:, -1, self.groups].amax(-1).float().cpu().numpy()
        return found

    def bare(self, texts: Sequence[str]) -> np.ndarray:
        return self.scores(texts, lambda rows, ids, **inputs: self.model(ids, **inputs).logits)

    def hooked(self, texts: Sequence[str], hooks: Callable[[list[int]], Hooks] = lambda rows: []) -> np.ndarray:
        return self.scores(texts, lambda rows, ids, **kw: self.model.run_with_hooks(ids, fwd_hooks=hooks(rows), **kw))

    def cached(
        self, texts: Sequence[str], names: list[str] | None, kept: dict[int, Tensor] | None = None
    ) -> np.ndarray:
        """Caches these names and keeps their last position; no lens is applied to them."""

        def forward(rows: list[int], ids: Tensor, **inputs: Any) -> Any:
            logits, cache = self.model.run_with_cache(ids, names_filter=names, **inputs)
            if names and kept is not None:
                kept.update(zip(rows, torch.stack([cache[name][:, -1] for name in names], 1), strict=True))
            return logits

        return self.scores(texts, forward)

    def trace(self, texts: Sequence[str]) -> np.ndarray:
        return self.cached(texts, trace_names(self.model), {})

    def deletions(self, prompts: Sequence[tlt.Prompt], spans: Sequence[str]) -> np.ndarray:
        """Scores over (prompt, none and then each span, option)."""
        texts = [p.text[:a] + p.text[b:] for p in prompts for a, b in [(0, 0), *(p.spans[name] for name in spans)]]
        return self.hooked(texts).reshape(len(prompts), len(spans) + 1, -1)

    def record(self, sources: Sequence[str], names: list[str]) -> Tensor:
        kept: dict[int, Tensor] = {}
        self.cached(sources, names, kept)
        return torch.stack([kept[i] for i in range(len(sources))])

    def substitutions(self, targets: Sequence[str], outputs: Tensor, names: list[str]) -> np.ndarray:
        """Scores over (target, none and then each source, option)."""

        def patch(x: Tensor, hook: Any, values: Tensor) -> Tensor:
            x[:, -1] = values
            return x

        def hooks(rows: list[int]) -> Hooks:
            return [(name, partial(patch, values=outputs[rows, i])) for i, name in enumerate(names)]

        return np.stack([np.r_[self.hooked([t]), self.hooked([t] * len(outputs), hooks)] for t in targets])

    def skips(self, texts: Sequence[str], width: int) -> np.ndarray:
        """Scores over (prompt, none and then each window, option)."""
        held: list[Tensor] = []

        def hooks(start: int, rows: list[int]) -> Hooks:
            return [
                (f"blocks.{start}.hook_resid_pre", lambda x, hook: held.append(x)),
                (f"blocks.{start + width - 1}.hook_resid_post", lambda x, hook: held.pop()),
            ]

        windows = [self.hooked(texts, partial(hooks, s)) for s in range(self.model.cfg.n_layers - width + 1)]
        return np.stack([self.hooked(texts), *windows], 1)


def trace_names(model: Any) -> list[str]:
    """The hook points that margins and their terms need."""
    return [
        f"blocks.{i}.hook_{name}" for i in range(model.cfg.n_layers) for name in ("resid_post", "attn_out", "mlp_out")
    ]

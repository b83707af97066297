"""The routed experts of a mixture. Their output is Σₑ wₑ · Eₑ(x), and the weights w are their activation.

Hugging Face calls one module for all of a block's experts, with (tokens, indices, weights). Hooks see the weights of
all experts, with 0 for those that the router did not choose.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .hooks import Through, replaced_forwards, unwrapped

MODULE = "experts"
NO_EXPERTS = f"none of its blocks has a module named `{MODULE}`"


def experts_in(block: nn.Module) -> Any:
    """The module that holds a block's routed experts; None in a dense block."""
    named = (module for name, module in block.named_modules() if name.rpartition(".")[2] == MODULE)
    return unwrapped(next(named, None))


def expert_outputs(run: Callable[..., Tensor], tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each weight over (token, expert) that is not 0: its token, its expert, and wₑ · Eₑ(x)."""
    rows, experts = weights.nonzero(as_tuple=True)
    outputs = run(tokens[rows], experts[:, None], weights[rows, experts, None]) if len(rows) else tokens[:0]
    return rows, experts, outputs.to(tokens.device)


@contextmanager
def around_experts(block: nn.Module, through: Through) -> Iterator[None]:
    """Let hooks change the ``"weights"``, and read the experts' ``"input"`` and ``"output"``."""
    module = experts_in(block)
    run = module.forward
    width = 0

    def note_width(block: object, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        nonlocal width
        width = (args[0] if args else kwargs["hidden_states"]).shape[1]

    def hooked(part: str, flat: Tensor) -> Tensor:
        return through(part, flat.unflatten(0, (-1, width))).flatten(0, 1)

    def forward(tokens: Tensor, chosen: Tensor, own_weights: Tensor) -> Tensor:
        zeros = own_weights.new_zeros(len(tokens), module.num_experts)
        times_chosen = zeros.scatter_add(1, chosen, torch.ones_like(own_weights))
        hooked("input", tokens)
        weights = hooked("weights", zeros.scatter_add(1, chosen, own_weights))
        output = run(tokens, chosen, weights.gather(1, chosen) / times_chosen.gather(1, chosen))
        rows, _, of_others = expert_outputs(run, tokens, weights.masked_fill(times_chosen > 0, 0))
        return hooked("output", output.to(tokens.device).index_add(0, rows, of_others))

    with block.register_forward_pre_hook(note_width, with_kwargs=True), replaced_forwards({module: forward}):
        yield

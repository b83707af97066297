"""The key-value cache of either kind of model."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..results.schema import Array
from .network import Network


class Cache:
    """What a model keeps of the tokens that some rows have been fed.

    Attributes:
        mask: Over (row, column), 0 for padding. For an encoder-decoder it is that of the prompts.
        prompts: What an encoder-decoder's encoder reads.
        state: The model's own objects, as its arguments.
    """

    def __init__(self, net: Network, mask: Tensor | None = None, prompts: Tensor | None = None) -> None:
        self.net = net
        self.mask = torch.empty(0, dtype=torch.long, device=net.device) if mask is None else mask
        self.prompts = prompts
        self.state: dict[str, Any] = {}

    def feed(self, ids: Tensor, is_real: Tensor, last_only: bool) -> Tensor:
        """Give the traced stack more tokens, and return each row's last logits."""
        net = self.net
        if not net.is_bridge:
            from transformer_lens import TransformerLensKeyValueCache

            if not self.state:
                self.state["past_kv_cache"] = TransformerLensKeyValueCache.init_cache(
                    net.model.cfg, net.device, len(ids)
                )
            logits: Tensor = net.model(ids, attention_mask=is_real, **self.state)
            return logits[:, -1]
        inputs = self._decoder_inputs(ids) if net.single_step else self._causal_inputs(ids, is_real, last_only)
        output = net.model.original_model(**inputs, **self.state, attention_mask=self.mask, use_cache=True)
        self.state["past_key_values"] = output.past_key_values
        last: Tensor = output.logits[:, -1]
        return last

    def _decoder_inputs(self, ids: Tensor) -> dict[str, Any]:
        if not self.state and self.prompts is not None:
            self.state["encoder_outputs"] = (self.net.encode(self.prompts, self.mask),)
        return {"decoder_input_ids": ids}

    def _causal_inputs(self, ids: Tensor, is_real: Tensor, last_only: bool) -> dict[str, Any]:
        net = self.net
        if net.leftover_windows and not self.state:  # the usual cache would drop keys that the model attends to
            self.state["past_key_values"] = DynamicCache()
        self.mask = torch.cat([self.mask, is_real], 1) if len(self.mask) else is_real
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        inputs: dict[str, Any] = {"input_ids": ids, "position_ids": positions[:, -ids.shape[1] :]}
        if last_only and not net.providers:  # Gemma 4 would cut its stream
            inputs["logits_to_keep"] = 1
        return {name: value for name, value in inputs.items() if name in net.arguments}

    def select(self, kept: Array) -> None:
        """Keep just these rows, in this order. One that is named several times is copied."""
        rows = torch.as_tensor(kept, device=self.net.device)
        if "encoder_outputs" in self.state:
            self.state["encoder_outputs"] = (_rows_of(self.state["encoder_outputs"][0], rows),)
        if self.net.is_bridge:
            self.mask = self.mask[rows]
            self.state["past_key_values"].reorder_cache(rows)
            return
        held = self.state["past_kv_cache"]
        held.previous_attention_mask = _rows_of(held.previous_attention_mask, rows)
        for entry in held.entries:
            entry.past_keys = _rows_of(entry.past_keys, rows)
            entry.past_values = _rows_of(entry.past_values, rows)


def _rows_of(values: Tensor, rows: Tensor) -> Tensor:
    return values[rows.to(values.device)]

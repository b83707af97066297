"""Chains of thought: letting a model write each once, and finding it again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from ...errors import TrajectoryError
from ...models.network import Network
from ...models.text.tokens import Encoded
from ...models.wiring.hooks import evaluating
from ...prompts.hashing import digest
from ...results.storage.atomic import write_bytes

N_LOGITS = 32  # kept with a chain, as evidence of the model that wrote it
# Entries of a configuration that say where and how a model was loaded, and not what it computes.
PLACEMENT = frozenset("_name_or_path transformers_version device n_devices model_name tokenizer_name".split())


@dataclass(frozen=True)
class ChainWriter:
    """Lets a model write chains.

    Attributes:
        seed: None for greedy decoding.
        folder: Where each chain is stored as soon as it is written, if anywhere.
    """

    net: Network
    end_ids: set[int]
    max_new_tokens: int
    seed: int | None
    temperature: float
    folder: Path | None

    def write_all(self, starts: Sequence[Encoded], progress: bool) -> list[list[int]]:
        """The ids that follow each start. Processes that share the folder share the work."""
        written: dict[int, list[int]] = {}
        with tqdm(total=len(starts), unit="chain", disable=not progress, delay=2, leave=False) as bar:
            for patience in (0, -1):  # first those that no other process is writing
                for index in sorted(set(range(len(starts))) - written.keys()):
                    with suppress(Timeout):
                        written[index] = self._stored_or_new(starts[index], patience)
                        bar.update()
        return [written[index] for index in range(len(starts))]

    @cached_property
    def _writer_hash(self) -> str:
        """The weights, the configuration and the rule for stopping."""
        entries = {name: value for name, value in self.net.config.to_dict().items() if name not in PLACEMENT}
        return digest(self.net.checksum, entries, sorted(self.end_ids), self.max_new_tokens)

    def _stored_or_new(self, start: Encoded, patience: float) -> list[int]:
        if self.folder is None or self.net.user_hooks():
            return self._new(start)
        sampling = None if self.seed is None else (self.seed, self.temperature, start.prompt.id)
        path = self.folder / f"{digest(self._writer_hash, start.ids.tolist(), sampling)}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f".{path.stem}.lock", timeout=patience):
            if path.exists():
                ids, logits = _read(path)
                # A hash misses what was changed in the modules themselves, such as their rotary frequencies.
                change = np.linalg.norm(np.subtract(self._logits(start, ids), logits))
                if change <= self.net.tolerance * np.linalg.norm(logits):
                    return ids
            ids = self._new(start)
            logits = self._logits(start, ids)
            write_bytes(path, json.dumps({"ids": ids, "logits": logits, "checksum": digest(ids, logits)}).encode())
        return ids

    def _logits(self, start: Encoded, ids: list[int]) -> list[float]:
        """Some of the logits that follow a chain."""
        whole = torch.tensor([[*start.ids.tolist(), *ids]], device=self.net.device)
        with evaluating(self.net.modules):
            logits = self.net.forward(whole, last_only=True)
        assert logits is not None
        return list(logits[0, -1, :N_LOGITS].tolist())

    def _new(self, start: Encoded) -> list[int]:
        net = self.net
        if net.context and len(start.ids) + self.max_new_tokens > net.context:
            raise TrajectoryError(
                f"{start.prompt.name} has {len(start.ids)} tokens, and {self.max_new_tokens} more would exceed the "
                f"{net.context} that {net.name} can take. Pass a smaller max_new_tokens=."
            )
        ids = torch.as_tensor(start.ids, dtype=torch.long, device=net.device)[None]
        devices = [] if net.device.type == "cpu" else [net.device]
        with (
            evaluating(net.modules),
            torch.random.fork_rng(devices, device_type=net.device.type if devices else "cuda"),
        ):
            torch.manual_seed(int(digest(self.seed, start.prompt.id), 16))
            whole = net.model.generate(
                ids,
                max_new_tokens=self.max_new_tokens,
                do_sample=self.seed is not None,
                temperature=self.temperature,
                stop_at_eos=bool(self.end_ids),
                eos_token_id=sorted(self.end_ids) or None,
                verbose=False,
            )
        return list(whole[0, len(start.ids) :].tolist())


def _read(path: Path) -> tuple[list[int], list[float]]:
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == digest(stored["ids"], stored["logits"]):
            return stored["ids"], stored["logits"]
    raise TrajectoryError(f"{path} is damaged. Delete it, and that chain is written again.")


def end_ids_of(net: Network, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokens with which a model ends its turn."""
    config = getattr(getattr(net.model, "original_model", None), "generation_config", None)
    declared = getattr(config, "eos_token_id", None)
    return {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}

"""Chains of thought: generating each once, and finding its sentences."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from ..errors import TrajectoryError
from ..models.hooks import evaluating
from ..models.network import Network
from ..models.tokens import Encoded
from ..prompts.hashing import digest
from ..prompts.spans import SENTENCE
from ..results.atomic import write_bytes


@dataclass(frozen=True)
class Chain:
    """A chain's text, and for a generated one its ids with the characters between them."""

    text: str
    ids: Sequence[int] | None = None
    edges: Sequence[int] = ()
    is_unfinished: bool = False

    @classmethod
    def written(
        cls, tokenizer: PreTrainedTokenizerBase, ids: list[int], end_ids: set[int], cue: str, most: int
    ) -> "Chain":
        """What the model wrote, up to the end of its turn, or to where it gives the cue itself."""
        length = next((index for index, id in enumerate(ids) if id in end_ids), len(ids))
        text = tokenizer.decode(ids[:length])
        lengths = [len(tokenizer.decode(ids[:end])) for end in range(length + 1)]
        edges = [min(edge, len(text)) for edge in accumulate(lengths, max)]
        is_unfinished = length == most and cue.strip() not in text
        if cue.strip() in text:
            length = bisect_left(edges, text.index(cue.strip()) + 1) - 1
        return cls(text[: edges[length]], ids[:length], edges[: length + 1], is_unfinished)

    def cuts(self) -> list[int]:
        """The character at which each sentence ends, after 0. A generated chain is cut between tokens."""
        ends = [match.start() + len(match[0].rstrip()) for match in SENTENCE.finditer(self.text)]
        if self.ids is not None:
            ends = [self.edges[bisect_left(self.edges, end)] for end in ends]
        return sorted({0, *ends})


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

    def _stored_or_new(self, start: Encoded, patience: float) -> list[int]:
        if self.folder is None or self.net.user_hooks():
            return self._new(start)
        sampling = None if self.seed is None else (self.seed, self.temperature, start.prompt.id)
        path = self.folder / f"{digest(self.net.checksum, start.ids.tolist(), self.max_new_tokens, sampling)}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f".{path.stem}.lock", timeout=patience):
            if not path.exists():
                ids = self._new(start)
                write_bytes(path, json.dumps({"ids": ids, "checksum": digest(ids)}).encode())
            with suppress(ValueError, KeyError, TypeError):
                stored = json.loads(path.read_bytes())
                if stored["checksum"] == digest(stored["ids"]):
                    return list(stored["ids"])
        raise TrajectoryError(f"{path} is damaged. Delete it, and that chain is written again.")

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


def end_ids_of(net: Network, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokens with which a model ends its turn."""
    config = getattr(getattr(net.model, "original_model", None), "generation_config", None)
    declared = getattr(config, "eos_token_id", None)
    return {*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id} - {None}

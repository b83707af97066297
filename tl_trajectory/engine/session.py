"""A model made ready for some prompts and edits: what `trace` and every experiment start from."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from ..edits.base import Edit
from ..edits.plan import Job, Plan, Position
from ..errors import TrajectoryError
from ..models.attention import TESTED, packing_limit
from ..models.head import Head
from ..models.network import Network, tensor_bytes
from ..models.options import token_groups, warn_of_misread_options
from ..models.origins import origin_of, plain_tokenizer
from ..models.tokens import Encoded, Encoder
from ..models.wiring import CheckFailed, expect_equal
from ..prompts.prompt import Prompt
from ..results.provenance import provenance
from ..results.schema import RESERVED, Array, prompt_frame, with_variables
from ..results.selection import with_setup
from .noise import noise_on
from .options import Options
from .packed import sort_key
from .passes import Captured, Read, Request, Runner
from .scores import OptionTable
from .selfcheck import checked, outputs

SORT_WINDOW = 8192  # prompts are reordered only within windows, so that a folder reads back in order quickly


class _BatchedPlan(Plan):
    """A plan that records an edit's sources in batches where it can."""

    runner: Runner

    def record(
        self, encoded: Sequence[Encoded], suffix: str, layers: Sequence[int], position: Position
    ) -> list[Tensor]:
        if position != "decision" or self.runner.layout == "plain" or not encoded:
            return super().record(encoded, suffix, layers, position)
        runner = replace(self.runner, plan=Plan(self.net, self.wiring, self.encoder))
        request = Request({"output": Read("hook_resid_post", layers[-1:]), "site": Read(suffix, layers)})
        found: dict[int, Tensor] = {}
        for indices, (captured,) in runner.run([Job(e) for e in encoded], request):
            found.update(zip(indices, captured["site"].cpu()[:, :, None], strict=True))
        return [found[i] for i in range(len(encoded))]


class Session:
    """Everything that is settled, and checked, before the first prompt runs.

    Attributes:
        prompts: The prompts that are kept, as they were given.
        encoded: Their tokens, after any edit of the text.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Prompt],
        options: Options,
        edits: Sequence[Edit] = (),
        *,
        tokenise: Callable[[Encoder], list[Encoded]] | None = None,
        whole_rows: bool = False,
    ) -> None:
        self.net = net = model if isinstance(model, Network) else Network(model, options.stack)
        self.options, self.edits, self.wiring = options, edits, checked(net)
        self.wiring.require("readout", net)
        self.head = Head.of(net).with_lens(options.lens, net)
        self.tokenizer = options.tokenizer or plain_tokenizer(net.model)
        self.encoder = Encoder(net, self.tokenizer, options)
        self.plan = plan = _BatchedPlan(net, self.wiring, self.encoder, [str(prompt.id) for prompt in prompts])
        plan.add(edits)
        self.left_out: list[str] = []
        if tokenise is None:
            self.encoded, self.left_out = self.encoder.encode_all([plan.rewrite(prompt) for prompt in prompts])
        else:
            self.encoded = tokenise(self.encoder)
        gone = set(self.left_out)
        self.prompts = [prompt for prompt in prompts if prompt.id not in gone]
        for encoded in self.encoded:
            plan.validate(encoded)
        self.groups = token_groups(self.tokenizer, self.prompts, options.option_tokens, len(self.head.weight))
        warn_of_misread_options(self.encoder, self.encoded, self.groups, options.option_tokens or {})
        self.user_hooks = net.user_hooks()
        self.runner = plan.runner = self._runner(whole_rows)

    @cached_property
    def noise(self) -> float:
        """How far rounding alone can move a margin of these prompts."""
        tokens = sorted({token for group in self.groups.values() for token in group})
        is_packable = self.wiring.supports("packed layout") and self.net.config.model_type in TESTED
        fastest = Runner(
            Plan(self.net, self.wiring, self.encoder),
            layout="packed" if is_packable or self.runner.layout == "packed" else "plain",
            tokens=self.runner.tokens,
            may_pad=self.wiring.supports("padding"),
        )
        return noise_on(fastest, self.head, self.encoded, tokens)

    def _runner(self, whole_rows: bool) -> Runner:
        """The fastest layout that is exact."""
        net, wiring, options = self.net, self.wiring, self.options
        longest = max(self.encoded, key=lambda encoded: len(encoded.ids))
        # A function that sees whole rows may index them in any way, so each prompt runs alone and unpadded.
        foreign = "the model has hooks of the user's" if self.user_hooks else self.plan.needs_plain
        runner = Runner(
            self.plan,
            tokens=options.batch_tokens or (1536 if net.device.type == "cpu" else 16384),
            most=options.batch_size or (1 if foreign else 512),
            may_pad=not foreign and wiring.supports("padding"),
            to_the_end=any("blocks." not in name for name in self.user_hooks),
        )
        reason = "asked for" if options.layout == "plain" else foreign or wiring.problems["block shortcuts"]
        if not net.is_bridge:
            reason = reason or wiring.problems["packed layout"]
        if reason:
            return replace(runner, reason=reason)
        reason = wiring.problems["packed layout"]
        if whole_rows:
            reason = reason or "attention patterns are read"
        if len(longest.ids) > packing_limit(net):
            reason = reason or f"a prompt exceeds the model's window of {packing_limit(net):.0f} tokens"
        thin = wiring.supports("thin last block") and not self.plan.sees_unread
        packed = replace(runner, layout="packed", thin=thin, hollow=wiring.supports("attention shortcut"))
        if not reason and net.config.model_type not in TESTED:
            reason = self._differs_at_length(packed, longest)
        if not reason:
            return packed
        return replace(runner, layout="plain" if net.causal else "bucketed", reason=reason)

    def _differs_at_length(self, packed: Runner, longest: Encoded) -> str:
        """An unfamiliar model may treat long prompts in a way that the short self-check cannot see."""
        runner = replace(packed, plan=Plan(self.net, self.wiring, self.encoder))
        found, wanted = (outputs(replace(runner, layout=name), [Job(longest)]) for name in ("packed", "plain"))
        try:
            expect_equal(self.net, found, wanted, "a prefix tree differs from plain rows on the longest prompt")
        except CheckFailed as error:
            return str(error)
        return ""

    def run(self, jobs: Sequence[Job], request: Request) -> Iterator[tuple[list[int], list[Captured]]]:
        """`Runner.run`, refusing hooks of the user's that change the logits behind the readout's back."""
        for indices, captured in self.runner.run(jobs, request):
            if "logits" in captured[0] and request.last == self.net.n_layers - 1:
                head = Head.of(self.net)
                ours = head.logits(head.features(captured[0]["output"][:, -1:]))[:, 0]
                try:
                    expect_equal(
                        self.net, ours, captured[0]["logits"], "A hook after the last block changes the logits"
                    )
                except CheckFailed as error:
                    raise TrajectoryError(f"{error}, which no layer can show. Move it to the last block.") from None
            yield indices, captured

    def final_request(self, variants: Iterable[Iterable[int]] = ()) -> Request:
        """A request for the last block's output alone."""
        return Request({"output": Read("hook_resid_post", [self.net.n_layers - 1])}, [set(v) for v in variants])

    def final_features(self, captured: Captured) -> Float[Tensor, "job 1 features"]:
        """The head's input at the last layer."""
        return self.head.features(captured["output"][:, -1:], self.net.n_layers - 1)

    def option_table(self, jobs: Iterable[Job]) -> OptionTable:
        """The options of these jobs."""
        return OptionTable(self.head, self.groups, [job.encoded.prompt for job in jobs])

    def order(self) -> Array:
        """The prompts in an order that keeps those together which batch well."""
        ids, packed = [encoded.ids for encoded in self.encoded], self.runner.layout == "packed"
        return np.array(
            sorted(range(len(ids)), key=lambda i: (i // SORT_WINDOW, sort_key(ids[i]) if packed else len(ids[i])))
        )

    def lengths(self) -> Array:
        """Each prompt's number of tokens."""
        return np.array([len(encoded.ids) for encoded in self.encoded])

    def frame(self, kind: str, reserved: Iterable[str] = (), with_metadata: bool = True, **settings: Any) -> xr.Dataset:
        """The prompts and the provenance of a result."""
        net, head, tokens = self.net, self.head, hashlib.sha256()
        for encoded in self.encoded:
            tokens.update(encoded.ids.tobytes() + b"\xff")
        lens = str(self.options.lens)
        if head.translators is not None:
            lens = (
                "tuned " + hashlib.sha256(b"".join(tensor_bytes(t.float()) for t in head.translators)).hexdigest()[:16]
            )
        attrs = provenance(
            kind,
            model=net.name,
            revision=origin_of(net.model).revision or "",
            weights=net.fingerprint,
            dtype=str(net.dtype).removeprefix("torch."),
            weight_processing=net.weight_processing,
            stack=net.stack,
            n_layers=net.n_layers,
            lens=lens,
            competitor="strongest",
            option_tokens=json.dumps(self.groups),
            tokenization=json.dumps(self.options.record(), default=_plain),
            tokens=tokens.hexdigest()[:16],
            template="; ".join(dict.fromkeys(repr(p.template) for p in self.prompts if p.template)),
            edits=json.dumps([repr(edit) for edit in self.edits]),
            skipped_layers=json.dumps(sorted(self.plan.skipped)),
            user_hooks=", ".join(self.user_hooks),
            left_out=json.dumps(self.left_out),
            layout=self.runner.layout,
            layout_reason=self.runner.reason,
            device=str(net.device),
            noise=self.noise,
            **settings,
        )
        if (chat := self.encoder.chat) is not None:
            attrs["chat_cue"] = "appended" if self.options.append_cue else "message"
            attrs |= {"chat_date": chat.date} if chat.date else {}
        if self.options.out or self.options.workers:
            attrs["weights_checksum"] = net.checksum
        counts = {"n_tokens": self.lengths(), "n_cut": [e.n_cut for e in self.encoded]}
        counts["position"] = [e.position for e in self.encoded]
        frame = with_setup(prompt_frame(self.prompts, attrs, RESERVED.union(reserved), with_metadata))
        return with_variables(frame, {name: (("prompt",), np.array(n, np.int32)) for name, n in counts.items()})


def _plain(value: object) -> object:
    """A NumPy number as Python's; any other value that JSON lacks as its text."""
    return value.item() if isinstance(value, np.generic) else repr(value)

"""How a model's blocks are wired, found by running it and not by trusting its name."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from ..errors import TrajectoryError
from .attention import OutputMap, attention_module, masking_taps
from .head import Head
from .hooks import Tap, evaluating, paused, storing
from .network import Network

STREAM = {"input": "hook_resid_pre", "output": "hook_resid_post"}
BRANCHES = {"attention": "hook_attn_out", "cross_attention": "hook_cross_attn_out", "mlp": "hook_mlp_out"}
# In a post-norm block `hook_attn_out` can be the normalised stream, and the midpoint is a norm's output.
POST_NORM = {"attention": "attn.o.hook_out", "after_attention": "ln1.hook_out", "after_mlp": "ln2.hook_out"}


class CheckFailed(Exception):  # noqa: N818
    """One part of the self-check did not hold."""


@dataclass
class Wiring:
    """What the self-check found.

    Attributes:
        sites: The hook point, within a block, of each thing that can be read.
        block: ``"sequential"``, ``"parallel"`` or ``"post_norm"``; None if the parts do not add up.
        masking: How a span is hidden: ``"scores"``, ``"mask_and_positions"`` or ``"mask"``.
        problems: For each feature that was checked, why it is off; "" if it works.
        noise: An estimate of how far batching alone moves a margin, from short random prompts.
        last_measured: The prompts on which the noise was last measured, and its value there.
    """

    sites: dict[str, str] = field(default_factory=lambda: dict(STREAM))
    block: str | None = None
    masking: str | None = None
    returns_tuple: bool = False
    problems: dict[str, str] = field(default_factory=dict)
    noise: float = 0.0
    last_measured: tuple[object, float] = (None, 0.0)

    @property
    def branches(self) -> list[str]:
        """The components that write to the stream, in order."""
        return [name for name in BRANCHES if name in self.sites]

    def supports(self, feature: str) -> bool:
        """Whether a feature passed its check."""
        return self.problems[feature] == ""

    def require(self, feature: str, net: Network) -> None:
        """Refuse a feature that failed its check."""
        if not self.supports(feature):
            raise TrajectoryError(
                f"{net.name} does not support {feature}: {self.problems[feature]}. "
                "`tl-trajectory check MODEL` lists what it supports."
            )

    def attempt(self, feature: str, check: Callable[[], None], needs: Iterable[str] = ()) -> None:
        """Run one check, and record its outcome."""
        try:
            if reasons := [self.problems[other] for other in needs if not self.supports(other)]:
                raise CheckFailed(reasons[0])
            check()
            self.problems[feature] = ""
        except CheckFailed as error:
            self.problems[feature] = str(error)
        except (torch.OutOfMemoryError, TrajectoryError):
            raise
        except Exception as error:  # an unknown architecture may fail in any way; that only turns the feature off
            self.problems[feature] = f"its check raised {type(error).__name__}: {str(error)[:120]}"


def distance(found: Tensor, wanted: Tensor) -> float:
    """The largest error of a vector, relative to its length."""
    found, wanted = found.cpu().double(), wanted.cpu().double()
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-12)).max())


def expect_equal(net: Network, found: Tensor, wanted: Tensor, otherwise: str) -> None:
    """Fail a check unless two tensors agree to the precision of the model's dtype."""
    error = distance(found, wanted)
    if not error <= (1e-4 if net.dtype.itemsize >= 4 else 5e-2):
        raise CheckFailed(f"{otherwise} (relative error {error:.1e})")


def probe_ids(net: Network, n: int, seed: int = 0) -> Tensor:
    """Ordinary token ids for checks, from the commoner part of the vocabulary."""
    size = net.model.cfg.d_vocab
    low, high = min(size // 4, 1000), min(size - size // 8, 5000)
    return torch.randint(low, high, (n,), generator=torch.Generator().manual_seed(seed))


class _Examiner:
    """The checks that need only plain forward passes."""

    def __init__(self, net: Network) -> None:
        self.net, self.wiring = net, Wiring()
        self.ids = probe_ids(net, 8)[None].to(net.device)
        self.component = "cross_attention" if net.single_step else "attention"
        module = attention_module(net, self.component)
        self.heads = [f"{module}.hook_{part}" for part in ("pattern", "v", "z")]
        extra = ["ln1.hook_in", "ln2.hook_in", *POST_NORM.values(), *self.heads]
        self.suffixes = [suffix for suffix in (*STREAM.values(), *BRANCHES.values(), *extra) if net.has(suffix)]

    def run(self, taps: Iterable[Tap] = (), ids: Tensor | None = None, **inputs: Any) -> dict[str, Tensor]:
        """Every site that fired in all blocks, over (layer, ...), and the logits."""
        net, store = self.net, dict[Any, Tensor]()
        layers = range(net.n_layers)
        reads = [Tap(net.hook(i, suffix), storing(store, (suffix, i))) for suffix in self.suffixes for i in layers]
        logits: Any = net.forward(self.ids if ids is None else ids, [*taps, *reads], **inputs)
        fired = [suffix for suffix in self.suffixes if all((suffix, i) in store for i in layers)]
        seen = {suffix: [store[suffix, i][0].cpu() for i in layers] for suffix in fired}
        found = {name: torch.stack(parts) for name, parts in seen.items() if len({p.shape for p in parts}) == 1}
        return found | {"logits": logits[0].cpu()}

    def examine(self) -> Wiring:
        net, wiring = self.net, self.wiring
        kinds: list[bool] = []
        handle = net.blocks[0].register_forward_hook(lambda *args: kinds.append(isinstance(args[2], tuple | list)))
        try:
            self.base = self.run()
        finally:
            handle.remove()
        wiring.returns_tuple = any(kinds)
        output = self.base.get(STREAM["output"])
        if output is not None and not (finite := output.isfinite().flatten(1).all(1)).all():
            raise TrajectoryError(
                f"{net.name} gives NaN or infinite activations from layer {int((~finite).nonzero()[0])} on. "
                "Check its weights; if it is in float16, use bfloat16 or float32."
            )
        wiring.attempt("readout", self.readout)
        wiring.attempt("decomposition", self.parts)
        wiring.attempt("direct attribution", self.linearity, needs=["readout", "decomposition"])
        wiring.attempt("heads", self.head_split, needs=["direct attribution"])
        wiring.attempt("stream edits", lambda: self.takes_effect(STREAM["output"]))
        wiring.attempt("branch edits", self.branch_edits, needs=["decomposition"])
        wiring.attempt("head edits", lambda: self.takes_effect(self.heads[-1]), needs=["decomposition"])
        wiring.attempt("span masks", self.masks)
        return wiring

    def readout(self) -> None:
        net, head, stream = self.net, Head.of(self.net), self.base[STREAM["output"]]
        if net.n_layers > 1:
            expect_equal(net, self.base[STREAM["input"]][1:], stream[:-1], "its blocks do not pass one stream on")
        features = head.features(stream[-1:])[0]
        if net.kind == "encoder_decoder" and net.stack == "encoder":
            expect_equal(net, features, net.encode(self.ids, None)[0], "the last readout is not the encoder's output")
            return
        logits = self.base["logits"]
        if not logits.isfinite().all():
            raise CheckFailed("its logits hold NaN or infinite values")
        expect_equal(net, head.logits(features), logits, "the last readout differs from the model's logits")

    def parts(self) -> None:
        base, wiring = self.base, self.wiring
        sites = {name: suffix for name, suffix in BRANCHES.items() if suffix in base}
        if not {"attention", "mlp"} <= sites.keys():
            raise CheckFailed("not every block has an attention and an MLP output")
        before, after = base[STREAM["input"]], base[STREAM["output"]]
        try:
            total = sum((base[suffix] for suffix in sites.values()), before)
            expect_equal(self.net, total, after, "its attention and MLP outputs do not add up to the stream")
        except CheckFailed:
            if not {"ln1.hook_in", "ln2.hook_in", *POST_NORM.values()} <= base.keys():
                raise
            sites |= POST_NORM
            otherwise = "its blocks are neither pre-norm nor post-norm"
            expect_equal(self.net, before + base[sites["attention"]], base["ln1.hook_in"], otherwise)
            expect_equal(self.net, base[sites["after_attention"]] + base[sites["mlp"]], base["ln2.hook_in"], otherwise)
            expect_equal(self.net, base[sites["after_mlp"]], after, otherwise)
            wiring.block = "post_norm"
            if torch.equal(base[BRANCHES["attention"]], base[sites["after_attention"]]):
                sites["after_attention"] = BRANCHES["attention"]  # the later of the two, so it shows edits at either
        else:
            mlp = self.changed(sites["attention"])[sites["mlp"]]
            wiring.block = "parallel" if torch.equal(mlp[0], base[sites["mlp"]][0]) else "sequential"
        wiring.sites |= sites

    def changed(self, suffix: str) -> dict[str, Tensor]:
        """A pass in which block 0's activation at one site is zero."""
        return self.run([Tap(self.net.hook(0, suffix), lambda x, hook: torch.zeros_like(x))])

    def takes_effect(self, suffix: str) -> None:
        site = STREAM["input"] if suffix == STREAM["output"] and self.net.n_layers > 1 else STREAM["output"]
        if torch.equal(self.changed(suffix)[site], self.base[site]):
            raise CheckFailed(f"an edit at {suffix} changes nothing")

    def branch_edits(self) -> None:
        for name in self.wiring.branches:
            self.takes_effect(self.wiring.sites[name])

    def linearity(self) -> None:
        if self.wiring.block == "post_norm" or Head.of(self.net).transform is not None:
            raise CheckFailed("its logits are not linear in the parts of the stream, even at a fixed norm scale")

    def head_split(self) -> None:
        pattern, value, z = (self.base[suffix] for suffix in self.heads)
        value = value.repeat_interleave(z.shape[2] // value.shape[2], 2)
        mixed = einsum(pattern.float(), value.float(), "l h q k, l k h d -> l q h d")
        expect_equal(self.net, mixed.flatten(2), z.flatten(2), "pattern × value is not its heads' output")
        head = Head.of(self.net)
        output_map, written = OutputMap(self.net, head, self.component), self.base[self.wiring.sites[self.component]]
        for layer in (0, self.net.n_layers - 1):
            found = output_map(layer, head.widen(z[layer]))
            expect_equal(self.net, found, written[layer], "its heads do not add up to the attention output")

    def masks(self) -> None:
        """Find a way to hide tokens by which they stop mattering, and no position moves."""
        net, hidden = self.net, torch.zeros_like(self.ids, dtype=torch.bool)
        hidden[:, 2:4] = True
        other = torch.where(hidden, probe_ids(net, 8, seed=1).to(net.device), self.ids)
        for method in ("scores", "mask_and_positions", "mask"):
            if method == "scores" and not (net.causal and net.has("attn.hook_attn_scores")):
                continue
            if method == "mask_and_positions" and (not net.is_bridge or net.kind == "encoder_decoder"):
                continue
            taps, inputs = hide(net, method, hidden, torch.ones_like(self.ids))
            first, second = (self.run(taps, ids, **inputs) for ids in (self.ids, other))
            unmoved = torch.equal(first[STREAM["input"]][0], self.base[STREAM["input"]][0])
            if unmoved and distance(first[STREAM["output"]][:, -1], second[STREAM["output"]][:, -1]) < 1e-5:
                self.wiring.masking = method
                return
        raise CheckFailed("tokens that are hidden from attention still reach the decision position")


def hide(net: Network, method: str | None, hidden: Tensor, mask: Tensor) -> tuple[list[Tap], dict[str, Tensor]]:
    """The hooks and the model inputs that hide some tokens of a right-padded batch."""
    if method == "scores":
        return masking_taps(net, hidden), {"attention_mask": mask}
    inputs = {"attention_mask": mask * ~hidden}
    if method == "mask_and_positions":
        inputs["position_ids"] = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    return [], inputs


_known: weakref.WeakKeyDictionary[Any, dict[Any, Wiring]] = weakref.WeakKeyDictionary()


def wiring_of(net: Network) -> Wiring:
    """Check a model, once for as long as its dtype, device and hook settings stay."""
    flags = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
    mode = getattr(net.model, "compatibility_mode", None)
    key = (net.stack, net.dtype, net.device, mode, *(getattr(net.model.cfg, flag, None) for flag in flags))
    known = _known.setdefault(net.model, {})
    if key not in known:
        with paused(net.modules), evaluating(net.modules), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the bridge warns of edits that it discards, which is what is tested
            known[key] = _Examiner(net).examine()
    return known[key]

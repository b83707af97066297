"""The first half of the self-check: how a model's blocks are wired, found by running it and not by its name."""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from ...errors import TrajectoryError
from ..network import Network
from ..unembedding import Unembedding
from .capabilities import CheckFailed, Wiring, distance, expect_equal, probe_ids
from .experts import MODULE, NO_EXPERTS, expert_outputs, experts_in
from .hooks import Point, Spliced, Tap, evaluating, paused, stop
from .masking import Masking, masking_inputs, masking_taps
from .outputs import OutputMap, branch_multiplier, layer_scales
from .sites import BRANCHES, EXPERTS, MIXERS, OVER_KEYS, POST_NORM, UNSCALED, Site, Sites, candidates

# The activations of one short prompt, without the dimension of rows.
Seen = dict[Point, Tensor]
LOGITS = "logits"

_known: weakref.WeakKeyDictionary[Any, dict[Any, Wiring]] = weakref.WeakKeyDictionary()


def wiring_of(net: Network) -> Wiring:
    """Check a model, once for as long as its precision, device and hook settings stay."""
    flags = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
    settings = [getattr(net.model.cfg, flag, None) for flag in flags]
    key = (net.stack, net.dtype, net.tolerance, net.device, getattr(net.model, "compatibility_mode", None), *settings)
    known = _known.setdefault(net.model, {})
    if key not in known:
        with paused(net.modules), evaluating(net.modules), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the bridge warns of edits that it discards, which is what is tested
            known[key] = _Examiner(net).examine()
    return known[key]


def watch(
    net: Network,
    ids: Tensor,
    points: Iterable[Point],
    taps: Sequence[Tap] = (),
    until: Site | None = None,
    **inputs: Any,
) -> Seen:
    """What passes those of these points that fire, and the logits unless the pass ends at `until`."""
    seen: Seen = {}

    def keep(point: Point, activation: Any, hook: object) -> None:
        if isinstance(activation, Tensor):
            seen[point] = activation[0].to("cpu", copy=True)

    watching = [Tap(point, partial(keep, point)) for point in dict.fromkeys(points)]
    ending = [Tap(until.point, stop)] if until else []
    logits = net.forward(ids, [*taps, *watching, *ending], **inputs)
    return seen if logits is None else seen | {LOGITS: logits[0].cpu()}


def _first_pass(net: Network, ids: Tensor, points: Sequence[Point]) -> Seen:
    """The model's own hook points, and those of ours that fire and leave the logits as they are."""
    seen = watch(net, ids, [point for point in points if point in net.points])
    splices = [point for point in points if isinstance(point, Spliced)]
    of_attention = [point for point in splices if point.module != MODULE]
    of_experts = [point for point in splices if point.module == MODULE and experts_in(net.blocks[point.layer])]
    for own in filter(None, (of_attention, of_experts)):
        try:
            with_splices = watch(net, ids, own)
            expect_equal(net, with_splices[LOGITS], seen[LOGITS], "")
        except torch.OutOfMemoryError:
            raise
        except Exception:  # an unknown module may fail in any way, and then has only its own points
            continue
        seen = with_splices | seen
    return seen


def _site(net: Network, component: str, layer: int, point: Point, activation: Tensor) -> Site:
    shape = activation.shape[:1] if component in OVER_KEYS else activation.shape[1:]
    scale = 1.0
    if isinstance(point, str) and point.endswith(UNSCALED):
        block = net.blocks[layer]
        own_scales = getattr(block, "mixer_contribution_scales", {})
        scale = own_scales.get(point.split(".")[-2], branch_multiplier(block))
    return Site(component, layer, point, tuple(shape), float(scale))


class _Examiner:
    """The checks that need only plain forward passes."""

    def __init__(self, net: Network) -> None:
        self.net = net
        self.ids = probe_ids(net, 8)[None].to(net.device)
        by_layer = [candidates(net.prefix, layer, net.single_step) for layer in range(net.n_layers)]
        points = [point for of_block in by_layer for choices in of_block.values() for point in choices]
        outputs: list[Any] = []
        with net.blocks[0].register_forward_hook(lambda module, inputs, output: outputs.append(output)):
            self.seen = _first_pass(net, self.ids, points)
        self.by_component: dict[str, dict[int, Site]] = {}
        for layer, of_block in enumerate(by_layer):
            for component, choices in of_block.items():
                point = next((point for point in choices if point in self.seen), None)
                if point is not None:
                    site = _site(net, component, layer, point, self.seen[point])
                    self.by_component.setdefault(component, {})[layer] = site
        self._drop_false_neurons()
        self.sites = Sites(net.name, net.n_layers, self.by_component)
        self.wiring = Wiring(self.sites, returns_tuple=isinstance(outputs[0], tuple | list))

    def _drop_false_neurons(self) -> None:
        """In a mixture of experts, the neurons' hook name stands for the whole output."""
        for layer, site in list(self.by_component.get("neurons", {}).items()):
            if site.shape == self.by_component["output"][layer].shape:
                del self.by_component["neurons"][layer]

    def values(self, component: str, seen: Seen | None = None) -> Tensor:
        """A component's activations over (layer, position, ...)."""
        return torch.stack([(seen or self.seen)[site.point] * site.scale for site in self.sites.of(component)])

    def watch(self, taps: Sequence[Tap], ids: Tensor, until: Site, **inputs: Any) -> Seen:
        """The stream and the MLPs in another pass."""
        points = [site.point for component in ("input", "output", "mlp") for site in self.sites.of(component)]
        return watch(self.net, ids, points, taps, until, **inputs)

    def examine(self) -> Wiring:
        wiring = self.wiring
        self.require_finite()
        wiring.attempt("readout", self.readout)
        wiring.attempt("decomposition", self.parts)
        if wiring.block != "post_norm":
            for component in POST_NORM:
                self.by_component.pop(component, None)
        wiring.attempt("direct attribution", self.linearity, needs=["readout", "decomposition"])
        wiring.attempt("heads", self.head_split, needs=["direct attribution"])
        wiring.attempt("stream edits", lambda: self.take_effect("output"))
        wiring.attempt("branch edits", lambda: self.take_effect(*wiring.branches), needs=["decomposition"])
        wiring.attempt("head edits", lambda: self.take_effect(f"{self.net.side}heads"), needs=["decomposition"])
        wiring.attempt("neuron edits", lambda: self.take_effect("neurons"), needs=["decomposition"])
        wiring.attempt("expert edits", self.experts)
        wiring.attempt("expert terms", self.expert_terms, needs=["expert edits", "direct attribution"])
        # A decoder's one step sees a single key, so only values can be seen to matter.
        inputs = ("value",) if self.net.single_step else ("query", "key", "value")
        wiring.attempt("query, key and value edits", lambda: self.take_effect(*inputs), needs=["decomposition"])
        wiring.attempt("pattern edits", lambda: self.take_effect("pattern"), needs=["decomposition"])
        wiring.attempt("span masks", self.masks)
        return wiring

    def require_finite(self) -> None:
        for site in self.sites.of("output"):
            if not self.seen[site.point].isfinite().all():
                raise TrajectoryError(
                    f"{self.net.name} gives NaN or infinite activations from layer {site.layer} on. "
                    "Check its weights; if it is in float16, use bfloat16 or float32."
                )

    def readout(self) -> None:
        net = self.net
        unembedding = Unembedding.of(net)
        stream = self.values("output")
        if not (self.sites.has("input") and self.sites.has("output")):
            raise CheckFailed("not every block shows its input and its output")
        if net.n_layers > 1:
            expect_equal(net, self.values("input")[1:], stream[:-1], "its blocks do not pass one stream on")
        features = unembedding.features(stream[-1])
        if net.kind == "encoder_decoder" and net.stack == "encoder":
            expect_equal(net, features, net.encode(self.ids, None)[0], "the last readout is not the encoder's output")
            return
        logits = self.seen[LOGITS]
        if not logits.isfinite().all():
            raise CheckFailed("its logits hold NaN or infinite values")
        expect_equal(net, unembedding.logits(features), logits, "the last readout differs from the model's logits")

    def parts(self) -> None:
        if not (self.sites.has("attention") and self.sites.has("mlp")):
            raise CheckFailed("not every block has a token mixer and an MLP")
        mixer_points = [str(site.point) for site in self.sites.of("attention")]
        mixers = tuple(kind for point in mixer_points for suffix, kind in MIXERS.items() if point.endswith(suffix))
        total = sum((self.values(name) for name in BRANCHES if self.sites.has(name)), self.values("input"))
        scaled = total * torch.tensor(layer_scales(self.net), device="cpu")[:, None, None]
        try:
            expect_equal(self.net, scaled, self.values("output"), "its branches do not add up to the stream")
        except CheckFailed:
            if not all(map(self.sites.has, POST_NORM)):
                raise
            self.post_norm()
        else:
            mlp = self.sites.at("mlp", 0).point
            is_parallel = torch.equal(self.zeroed(self.sites.at("attention", 0))[mlp], self.seen[mlp])
            self.wiring.block = "parallel" if is_parallel else "sequential"
        self.wiring.mixers = mixers

    def post_norm(self) -> None:
        values = self.values
        otherwise = "its blocks are neither pre-norm nor post-norm"
        expect_equal(self.net, values("input") + values("projected_heads"), values("before_first_norm"), otherwise)
        expect_equal(self.net, values("after_attention") + values("mlp"), values("before_second_norm"), otherwise)
        expect_equal(self.net, values("after_mlp"), values("output"), otherwise)
        if torch.equal(values("attention"), values("after_attention")):
            self.rename("attention", "after_attention")  # the later of the two, so it shows edits at either
        self.rename("projected_heads", "attention")
        self.wiring.block = "post_norm"

    def rename(self, old: str, new: str) -> None:
        sites = self.by_component.pop(old)
        self.by_component[new] = {layer: site._replace(component=new) for layer, site in sites.items()}

    def zeroed(self, site: Site) -> Seen:
        """A pass in which the activation at one site is zero. It runs on until that must show in a block's output."""
        last = self.net.n_layers - 1 if site.component == "output" else site.layer
        zeroing = Tap(site.point, lambda activation, hook: torch.zeros_like(activation))
        return self.watch([zeroing], self.ids, self.sites.at("output", last))

    def take_effect(self, *components: str) -> None:
        """Each kind of point at which these components lie must let an edit through."""
        for component in components:
            if not self.sites.of(component):
                raise CheckFailed(f"it has no hook point for its {component}")
            first_of_kind = {_kind(site.point): site for site in reversed(self.sites.of(component))}
            for site in first_of_kind.values():
                edited = self.zeroed(site)
                last = [output.point for output in self.sites.of("output") if output.point in edited][-1]
                if torch.equal(edited[last], self.seen[last]):
                    raise CheckFailed(f"an edit of its {component} changes nothing")

    def experts(self) -> None:
        """The experts of a block, each run alone, must add up to their output."""
        if not any(map(experts_in, self.net.blocks)):
            raise CheckFailed(NO_EXPERTS)
        if not self.sites.of("experts"):
            raise CheckFailed(f"its module `{MODULE}` is not called with (tokens, indices, weights)")
        layer = self.sites.of("experts")[0].layer
        weights, tokens, output = (self.seen[self.sites.at(name, layer).point] for name in EXPERTS)
        run = experts_in(self.net.blocks[layer]).forward
        rows, _, outputs = expert_outputs(run, tokens.to(self.net.device), weights.to(self.net.device))
        total = torch.zeros_like(output).index_add(0, rows.cpu(), outputs.cpu())
        expect_equal(self.net, total, output, "its experts do not add up to their output")
        self.take_effect("experts")
        self.wiring.experts_a_token = int(weights.count_nonzero(-1).max())

    def expert_terms(self) -> None:
        weights = self.sites.of("experts")[0]
        mlp = self.sites.at("mlp", weights.layer)
        routed = self.seen[self.sites.at("experts_output", weights.layer).point]
        total = self.zeroed(weights)[mlp.point] * mlp.scale + routed * branch_multiplier(self.net.blocks[mlp.layer])
        otherwise = "its experts' output is changed, as by a norm, before it joins the stream"
        expect_equal(self.net, total, self.seen[mlp.point] * mlp.scale, otherwise)

    def linearity(self) -> None:
        if self.wiring.block == "post_norm" or Unembedding.of(self.net).transform is not None:
            raise CheckFailed("its logits are not linear in the parts of the stream, even at a fixed norm scale")

    def head_split(self) -> None:
        side = self.net.side
        all_heads = self.sites.of(f"{side}heads")
        if not all_heads:
            raise CheckFailed("it has no hook point for its heads")
        unembedding = Unembedding.of(self.net)
        for heads in dict.fromkeys([*all_heads[:2], all_heads[-1]]):
            written = self.sites.at(f"{side}attention", heads.layer)
            projected = OutputMap.of(self.net, unembedding, heads)(unembedding.widen(self.seen[heads.point]))
            otherwise = "its heads do not add up to the attention output"
            expect_equal(self.net, projected, self.seen[written.point] * written.scale, otherwise)
        for site in self.sites.of(f"{side}pattern"):
            pattern = self.seen[site.point].float()
            value = self.seen[self.by_component[f"{side}value"][site.layer].point].float()
            z = self.seen[self.by_component[f"{side}heads"][site.layer].point]
            mixed = einsum(pattern, value.repeat_interleave(len(pattern) // value.shape[1], 1), "h q k, k h d -> q h d")
            if gate := self.by_component.get("gate", {}).get(site.layer):
                mixed = mixed * self.seen[gate.point].reshape(z.shape).sigmoid()
            expect_equal(self.net, mixed.flatten(1), z.flatten(1), "pattern × value is not its heads' output")

    def masks(self) -> None:
        """Find a way to hide tokens by which they stop mattering, and no position moves."""
        net = self.net
        hidden = (torch.arange(8, device=net.device) // 2 == 1)[None]
        other_ids = torch.where(hidden, probe_ids(net, 8, seed=1).to(net.device), self.ids)
        methods: list[Masking] = ["scores"] if net.causal and self.sites.has("scores") else []
        methods += ["mask_and_positions", "mask"] if net.is_bridge and net.kind != "encoder_decoder" else ["mask"]
        last = self.sites.at("output", net.n_layers - 1)
        for method in methods:
            taps = masking_taps(self.sites.of("scores"), hidden) if method == "scores" else []
            inputs = {} if method == "scores" else masking_inputs(method, hidden, torch.ones_like(self.ids))
            masked = self.watch(taps, self.ids, last, **inputs)
            with_other_tokens = self.watch(taps, other_ids, last, **inputs)
            is_unmoved = torch.equal(self.values("input", masked)[0], self.values("input")[0])
            leak = distance(self.values("output", masked)[:, -1], self.values("output", with_other_tokens)[:, -1])
            if is_unmoved and leak < 1e-5:
                self.wiring.masking = method
                return
        raise CheckFailed("tokens that are hidden from attention still reach the decision position")


def _kind(point: Point) -> object:
    """A point, apart from its block."""
    return point._replace(layer=0) if isinstance(point, Spliced) else str(point).split(".", 2)[-1]

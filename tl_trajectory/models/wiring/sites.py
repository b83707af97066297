"""Places in a model. This is the one file that knows TransformerLens's hook names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import TrajectoryError
from .experts import MODULE
from .hooks import Derived, Point, Spliced

INPUT = "hook_resid_pre"
OUTPUT = "hook_resid_post"
EMBEDDING = "hook_embed"
# What writes to the stream, in order, each with the points that it may pass. The first that fires in a block counts.
BRANCHES = {
    "attention": ("hook_attn_out", "linear_attn.hook_out", "conv.hook_out", "mixer.hook_out"),
    "state_space": ("mamba.hook_out",),
    "cross_attention": ("hook_cross_attn_out",),
    "mlp": ("hook_mlp_out",),
    "per_layer_input": ("post_per_layer_input_norm.hook_out",),
}
MIXERS = dict(zip(BRANCHES["attention"], ("attention", "linear_attention", "convolution", "state_space"), strict=True))
# These points lie before the multiplier that their block applies.
UNSCALED = ("mixer.hook_out", "mamba.hook_out")
# In a post-norm block `hook_attn_out` can be the normalised stream, and the midpoint is a norm's output.
POST_NORM = {
    "projected_heads": ("attn.o.hook_out",),
    "before_first_norm": ("ln1.hook_in",),
    "after_attention": ("ln1.hook_out",),
    "before_second_norm": ("ln2.hook_in",),
    "after_mlp": ("ln2.hook_out",),
}
ATTENTION = {
    "query": ("hook_rot_q", "hook_q"),
    "key": ("hook_rot_k", "hook_k"),
    "value": ("hook_v",),
    "scores": ("hook_attn_scores",),
    "pattern": ("hook_pattern",),
    "gate": ("hook_q_gate",),
    "heads": ("hook_z",),
}
PROJECTIONS = {"q": "attn.hook_q", "k": "attn.hook_k", "v": "attn.hook_v"}  # ahead of any norm or rotation
NEURONS = ("mlp.hook_post", "shared_mlp.hook_post")
EXPERTS = {"experts": "weights", "experts_input": "input", "experts_output": "output"}
WITHIN_MLP = ("neurons", *EXPERTS)
# Their activations are over (row, head, query, key). All others begin with (row, position).
OVER_KEYS = ("scores", "pattern", "cross_scores", "cross_pattern")
# In the last block, these parts need run only for the tokens that are read.
THINNED = [(f"{part}.hook_in", f"{part}.hook_out") for part in ("attn.q", "attn.o", "mlp")]
OTHER = "other"
MIDPOINT = "hook_resid_mid"
NORMALIZED = "ln2.hook_normalized"  # ahead of the norm's gain, and so the MLP's input once that is folded
MLP_INPUTS = ("mlp.hook_in", NORMALIZED, "ln2.hook_out")
# The components at which a dictionary may lie, by the names of both TransformerLens 3 and 4.
DICTIONARY_SITES = {
    OUTPUT: "residual",
    "hook_out": "residual",
    INPUT: "residual_pre",
    "hook_in": "residual_pre",
    "hook_attn_out": "attention",
    "attn.hook_out": "attention",
    "hook_mlp_out": "mlp",
    "mlp.hook_out": "mlp",
}


class Site(NamedTuple):
    """One component's activation in one block.

    Attributes:
        component: A key of the tables above, ``"input"``, ``"output"``, ``"embedding"``, or `OTHER`.
        shape: Of the activation at one position; without the keys, if it runs over those.
        scale: What the activation is multiplied by before it joins the stream.
    """

    component: str
    layer: int
    point: Point
    shape: tuple[int, ...] = ()
    scale: float = 1.0

    @property
    def actual(self) -> str:
        """The component that a change here writes to."""
        return self.point.component if isinstance(self.point, Derived) else self.component

    @property
    def derived(self) -> Derived:
        """The point of a dictionary's features."""
        assert isinstance(self.point, Derived)
        return self.point

    @property
    def first_block(self) -> int:
        """The first block that a change here can affect."""
        return self.layer + 1 if self.actual == "output" else self.layer

    @property
    def needs_rows(self) -> bool:
        """Whether the activation makes sense only where a prompt has a row of its own."""
        return self.component in (*OVER_KEYS, OTHER)


@dataclass(frozen=True)
class Sites:
    """The sites that one stack of blocks has, by component and layer."""

    model_name: str
    n_layers: int
    by_component: Mapping[str, Mapping[int, Site]]

    @property
    def last_output(self) -> tuple[Site, ...]:
        """The last block's output alone, which is all that final scores need."""
        return self.of("output")[-1:]

    def has(self, component: str) -> bool:
        """Whether every block has this component."""
        return len(self.by_component.get(component, ())) == self.n_layers

    def of(self, component: str) -> tuple[Site, ...]:
        """The component's sites, in the blocks that have it."""
        return tuple(self.by_component.get(component, {}).values())

    def at(self, component: str, layer: int) -> Site:
        """One site, which must be there."""
        if layer not in self.by_component.get(component, ()):
            having = list(self.by_component.get(component, ()))
            remedy = f"Only the blocks {having} have." if having else "No block has."
            raise TrajectoryError(f"Block {layer} of {self.model_name} has no site for {component!r}. {remedy}")
        return self.by_component[component][layer]

    def over(self, component: str, layers: Iterable[int]) -> tuple[Site, ...]:
        """The sites in these blocks, which must be there."""
        return tuple(self.at(component, layer) for layer in layers)

    def named(self, name: str, points: Mapping[str, Any], prefix: str) -> Site:
        """The site of a hook point that the user names, under any of its aliases."""
        if name not in points:
            raise TrajectoryError(
                f"{self.model_name} has no hook point {name!r}. Names look like {hook_name(prefix, 0, OUTPUT)!r}; "
                "model.hook_dict lists them."
            )
        layer = block_of(name, prefix) or 0
        for sites in self.by_component.values():
            site = sites.get(layer)
            if site is not None and isinstance(site.point, str) and points[site.point] is points[name]:
                return site._replace(point=name, scale=1.0)
        if name.endswith(ATTENTION["scores"] + ATTENTION["pattern"]):
            return Site("pattern", layer, name)
        return Site(OTHER, layer, name)


def hook_name(prefix: str, layer: int, suffix: str) -> str:
    """The full name of a hook point in a block of the stack that has this prefix."""
    return f"{prefix}blocks.{layer}.{suffix}"


def block_of(name: str, prefix: str) -> int | None:
    """The block of this stack in which a hook point lies, if any."""
    match = re.match(rf"{prefix}blocks\.(\d+)\.", name)
    return int(match[1]) if match else None


def attention_modules(single_step: bool) -> dict[str, str]:
    """A block's attention modules, by the prefix of their components."""
    return {"": "self_attn", "cross_": "cross_attn"} if single_step else {"": "attn"}


def heads_of(branch: str) -> str:
    """The component that holds the heads' outputs of ``"attention"`` or ``"cross_attention"``."""
    return branch.replace("attention", "heads")


def candidates(prefix: str, layer: int, single_step: bool) -> dict[str, list[Point]]:
    """For each component of a block, the points that it may pass, the best first."""
    suffixes = {"input": (INPUT,), "output": (OUTPUT,), **BRANCHES, **POST_NORM, "neurons": NEURONS}
    points: dict[str, list[Point]] = {
        component: [hook_name(prefix, layer, suffix) for suffix in names] for component, names in suffixes.items()
    }
    for side, module in attention_modules(single_step).items():
        for part, names in ATTENTION.items():
            hook_names = [hook_name(prefix, layer, f"{module}.{name}") for name in names]
            spliced = [] if part in ("heads", "gate") else [Spliced(layer, module, part)]
            points[side + part] = [*spliced, *hook_names]
    points["heads"].append(Spliced(layer, "linear_attn", "heads"))
    points |= {component: [Spliced(layer, MODULE, part)] for component, part in EXPERTS.items()}
    if layer == 0:
        points["embedding"] = [hook_name(prefix, 0, INPUT) if prefix else EMBEDDING]
    return points


def looks_like_a_hook_point(name: object) -> bool:
    return isinstance(name, str) and "hook_" in name


def lies_in_a_block(name: str) -> bool:
    """Whether a point lies in a block of any stack."""
    return "blocks." in name


def misses_the_stream(name: str) -> bool:
    """Whether, on a bridge, an edit at this point reaches only the next norm."""
    return name.endswith(MIDPOINT)

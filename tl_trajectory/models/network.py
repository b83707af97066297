"""One view of a `TransformerBridge` or a `HookedTransformer`, and of one stack of its blocks."""

import hashlib
import inspect
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, wraps
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

from ..errors import TrajectoryError, check_choice
from ..results.doubts import Arguments, Made
from .loading.adapters import has_adapters
from .loading.load_model import Model, has_hooked_transformer, require_working_version
from .loading.origins import origin_of, published_generation_config
from .wiring.hooks import StopPass, Tap, at_real_points, attached, unwrapped, users_hook_ids
from .wiring.sites import INPUT, OUTPUT, hook_name
from .wiring.splices import spliced

Stack = Literal["decoder", "encoder"]
WINDOW_FIELDS = frozenset({"sliding_window", "attention_chunk_size", "layer_types"})


def tensor_bytes(tensor: Tensor) -> bytes:
    """A tensor's values, the same on every device."""
    return tensor.detach().contiguous().cpu().view(torch.uint8).numpy().tobytes()


def short_hash(*tensors: Tensor) -> str:
    """A name for some tensors' values."""
    return hashlib.sha256(b"".join(map(tensor_bytes, tensors))).hexdigest()[:16]


def tensors(module: Any, *names: str) -> list[Any]:
    """A module's tensors by name, fetched if they are offloaded; None for those that it lacks."""
    with align_module_device(module):
        attributes = [getattr(module, name, None) for name in names]
        return [tensor.detach() if isinstance(tensor, Tensor) else None for tensor in attributes]


_turns: "weakref.WeakKeyDictionary[nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()
_new_turn = threading.Lock()


def turn_on(model: object) -> AbstractContextManager[object]:
    """A lock for one model. Hooks are state of the model, so threads that use it must take turns."""
    if not isinstance(model, nn.Module):
        return nullcontext()
    with _new_turn:
        return _turns.setdefault(model, threading.RLock())


def taking_turns(function: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Make a function wait for its turn on its argument `model`."""
    signature = inspect.signature(function)

    @wraps(function)
    def waiting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        with turn_on(signature.bind(*args, **kwargs).arguments["model"]):
            return function(*args, **kwargs)

    return waiting


class Network:
    """The user's model, which is never changed, with the names and calls that its kind needs.

    Attributes:
        kind: ``"decoder"``, ``"encoder"`` or ``"encoder_decoder"``.
        stack: ``"decoder"`` or ``"encoder"``: whose blocks are traced.
        causal: Whether the prompt's tokens see only those before them.
        single_step: Whether the traced stack runs on one start token and not on the prompt.
        side: What the components of the attention that reads the prompt begin with.
    """

    def __init__(self, model: Model, stack: str | None = None) -> None:
        classes = {cls.__name__ for cls in type(model).__mro__}
        if not classes & {"HookedTransformer", "TransformerBridge"}:
            raise TrajectoryError(
                f"Expected a TransformerBridge or a HookedTransformer, not a {type(model).__name__}. "
                "Load it with tlt.load_model, which takes a loaded Hugging Face or peft model as hf_model=."
            )
        self.model = model
        self.is_bridge = "TransformerBridge" in classes
        if self.is_bridge and has_hooked_transformer():
            raise TrajectoryError(
                "The bridge of TransformerLens 3 ignores unknown hooks without a word, so it is not supported. "
                "Use a HookedTransformer, or TransformerLens 4."
            )
        require_working_version()
        if self.is_bridge and has_adapters(model.original_model):
            raise TrajectoryError(
                "This bridge wraps a model with adapters, which TransformerLens drops or misreads. "
                "Use tlt.load_model(name, hf_model=model), which merges them into a copy."
            )
        self.config = model.original_model.config if self.is_bridge else model.cfg
        if getattr(self.config, "is_encoder_decoder", False):
            self.kind = "encoder_decoder"
        else:
            self.kind = "decoder" if model.cfg.attention_dir == "causal" else "encoder"
        stacks = ("decoder", "encoder") if self.kind == "encoder_decoder" else (self.kind,)
        self.stack = stack or stacks[0]
        check_choice("stack", self.stack, stacks)
        self.causal = self.kind == "decoder"
        self.single_step = self.kind == "encoder_decoder" and self.stack == "decoder"
        self.side = "cross_" if self.single_step else ""
        self.prefix = f"{self.stack}_" if self.kind == "encoder_decoder" else ""
        self.points: dict[str, Any] = dict(model.hook_dict)
        self.blocks: list[Any] = list(getattr(model, f"{self.prefix}blocks", ()))
        self.n_layers = len(self.blocks)
        self.name = origin_of(model).name
        if not (self.blocks and self.has(INPUT) and self.has(OUTPUT)):
            raise TrajectoryError(
                f"{self.name} has no stack of blocks with hooks on the stream, so it cannot be traced."
            )
        self.dtype: torch.dtype = next(weights.dtype for weights in model.parameters() if weights.is_floating_point())
        self.device = torch.device(model.cfg.device or "cpu")
        first = next(model.parameters()).device
        if first.type != "meta" and model.cfg.n_devices == 1:  # `cfg.device` misses a plain `.to`
            self.device = first

    def n_positions(self, n_tokens: int, steps: Sequence[int] = ()) -> int:
        """How many positions the traced stack has for a prompt of this length. A decoder may be fed further `steps`."""
        return 1 + len(steps) if self.single_step else n_tokens

    def hook(self, layer: int, suffix: str) -> str:
        """The full name of a hook point in a block of the traced stack."""
        return hook_name(self.prefix, layer, suffix)

    def has(self, suffix: str) -> bool:
        """Whether every block has this hook point."""
        return all(self.hook(layer, suffix) in self.points for layer in range(self.n_layers))

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module, the wrapped Hugging Face model's included."""
        inner = self.model.original_model.modules() if self.is_bridge else ()
        return list(dict.fromkeys([*self.model.modules(), *inner, *self.points.values()]))

    @cached_property
    def block_devices(self) -> list[torch.device]:
        """Where each block's weights lie."""
        return [next(block.parameters()).device for block in self.blocks]

    def user_hooks(self) -> list[str]:
        """Where the user has hooks of their own."""
        hooked = filter(users_hook_ids, self.modules)
        return [str(getattr(module, "name", None) or type(module).__name__) for module in hooked]

    @cached_property
    def providers(self) -> list[int]:
        """The blocks whose keys and values later blocks use as their own."""
        attentions = [unwrapped(getattr(block, "attn", None)) for block in self.blocks]
        if not any(getattr(attention, "is_kv_shared_layer", False) for attention in attentions):
            return []
        return [layer for layer, attention in enumerate(attentions) if attention.store_full_length_kv]

    @cached_property
    def leftover_windows(self) -> set[str]:
        """Settings of attention windows that the configuration holds, but that this family lacks and so ignores."""
        config = self.config.get_text_config()
        declared = inspect.signature(type(config)).parameters
        return {name for name in WINDOW_FIELDS if vars(config).get(name) and name not in declared}

    @cached_property
    def end_ids(self) -> set[int]:
        """The tokens at which the checkpoint asks generation to stop."""
        config = (
            self.model.original_model.generation_config if self.is_bridge else published_generation_config(self.model)
        )
        declared = [] if config.eos_token_id is None else config.eos_token_id
        return {declared} if isinstance(declared, int) else set(declared)

    @cached_property
    def tolerance(self) -> float:
        """The relative error up to which two calculations count as equal. TF32 rounds more than float32 does."""
        if self.dtype.itemsize < 4:
            return 5e-2
        exact = torch.randn(64, 64, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
        rounded = exact.to(self.dtype).to(self.device)
        error = ((rounded @ rounded).cpu() - exact @ exact).norm() / (exact @ exact).norm()
        if error < 1e-5:
            return 1e-4
        return 1e-2 if error < 1e-3 else 5e-2

    @cached_property
    def arguments(self) -> set[str]:
        """Those that the Hugging Face model takes."""
        return set(inspect.signature(self.model.original_model.forward).parameters) if self.is_bridge else set()

    @contextmanager
    def hooked(self, taps: Sequence[Tap]) -> Iterator[None]:
        """Within this, these hooks act."""
        taps = [real for tap in taps for real in at_real_points(tap)]
        with attached(self.points, taps), spliced(self.blocks, taps):
            yield

    def forward(self, ids: Tensor, taps: Sequence[Tap] = (), last_only: bool = False, **inputs: Any) -> Tensor | None:
        """Run token ids under some hooks. Return the logits, or None if a hook stopped the pass."""
        if "use_cache" in self.arguments:
            inputs["use_cache"] = False
        if last_only and "logits_to_keep" in self.arguments and not self.providers:  # Gemma 4 would cut its stream
            inputs["logits_to_keep"] = 1
        if self.kind == "encoder_decoder" and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = torch.full_like(ids[:, :1], self.config.decoder_start_token_id)
        inputs.setdefault("attention_mask", None)
        if not self.is_bridge and inputs["attention_mask"] is None:
            # Without a mask it would take the tokenizer's pad id, often also BOS or EOS, for padding.
            inputs["attention_mask"] = torch.ones_like(ids)
        with self.hooked(taps), suppress(StopPass):
            logits: Tensor = self.model(ids, **inputs)
            return logits
        return None

    def encode(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """The output of an encoder-decoder's encoder."""
        output: Tensor = self.model.original_model.get_encoder()(input_ids=ids, attention_mask=mask)[0]
        return output

    @property
    def context(self) -> int | None:
        """The most tokens that the model can take; None where positions are relative or absent."""
        if not self.is_bridge:
            return int(self.model.cfg.n_ctx)
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if limit and "roberta" in self.config.model_type:  # its positions start after the padding index
            return int(limit - self.config.pad_token_id - 1)
        return limit if limit and limit > 0 else None

    @property
    def weight_processing(self) -> str:
        """What TransformerLens did to the published weights."""
        if self.is_bridge:
            return "processed" if getattr(self.model, "_weights_processed", False) else "none"
        embedding = self.model.W_E[:64].float()
        centered = bool(embedding.mean(-1).abs().max() < 1e-2 * embedding.std() / embedding.shape[-1] ** 0.5)
        return "processed" if centered or str(self.model.cfg.normalization_type).endswith("Pre") else "none"

    def _weights(self) -> Iterator[Tensor]:
        """Every tensor of weights, once. Those that are offloaded are fetched in turn."""
        parameters = list(self.model.parameters())
        offloaded = {
            weights: (module, name)
            for module in filter(has_offloaded_params, self.modules if any(own.is_meta for own in parameters) else ())
            for name, weights in module.named_parameters(recurse=False)
        }
        for weights in parameters:
            if not weights.is_meta:
                yield weights.detach()
            elif weights in offloaded and not self._is_tied_copy(*offloaded[weights]):
                yield from tensors(*offloaded[weights])

    def _is_tied_copy(self, module: nn.Module, name: str) -> bool:
        """Offloading gives an unembedding weights of its own, even where they are those of the embeddings."""
        inner = self.model.original_model
        if name != "weight" or module is not unwrapped(inner.get_output_embeddings()):
            return False
        embeddings = unwrapped(inner.get_input_embeddings())
        return torch.equal(tensors(module, name)[0].cpu(), tensors(embeddings, name)[0].cpu())

    @cached_property
    def _samples(self) -> list[tuple[Tensor, Tensor]]:
        """Of each tensor of weights, some values and a wrapping sum of its bits."""
        samples = []
        for weights in self._weights():
            step = max(1, weights.numel() // 257)
            if weights.ndim == 2 and weights.stride(0) == 1 < weights.stride(1):  # flattening it would copy it
                places = torch.arange(0, weights.numel(), step, device=weights.device)
                values = weights[places // weights.shape[1], places % weights.shape[1]]
                flat = weights.T
            else:
                flat = weights.flatten()
                values = flat[::step]
            bits = flat.view(torch.int16 if weights.itemsize > 1 else torch.int8)
            total = bits.sum(dtype=bits.dtype)[None]
            samples.append((values.to(self.device, torch.float32), total.to(self.device, torch.float32)))
        return samples

    @cached_property
    def fingerprint(self) -> str:
        """Tells checkpoints of one name apart, and notices weights that were edited in place.

        It hashes a sample of each tensor and a wrapping sum of its bits. Unlike a sum of floats that
        is the same on every device, and unlike a full hash it costs one read of the weights.
        """
        return short_hash(torch.cat([part for sample in self._samples for part in sample]))

    @property
    def rounded_fingerprints(self) -> dict[str, str]:
        """By dtype, a hash of that sample rounded to it. These recognise a checkpoint that is loaded in another."""
        values = torch.cat([values for values, _ in self._samples]).cpu()
        return {dtype: short_hash(values.to(getattr(torch, dtype))) for dtype in ("float32", "bfloat16", "float16")}

    @cached_property
    def checksum(self) -> str:
        """A CRC of every weight. It is slower than the fingerprint, in whose sum changes can cancel."""
        crc = 0
        for weights in self._weights():
            for part in weights.flatten().split(1 << 24):
                crc = zlib.crc32(part.cpu().view(torch.uint8).numpy(), crc)
        return f"{crc:08x}"

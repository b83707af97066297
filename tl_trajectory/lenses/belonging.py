"""Whether a lens, a probe or a dictionary belongs to the model to which it is applied."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import TrajectoryError
from ..models.loading.origins import commit_of, origin_of
from ..models.network import Network
from ..results.record import Record


def identity_of(net: Network) -> dict[str, str]:
    """The attributes by which a result, and whatever is fitted on it, knows its model again."""
    return {
        "model": net.name,
        "weights": net.fingerprint,
        "weights_rounded": json.dumps(net.rounded_fingerprints),
        "dtype": str(net.dtype).removeprefix("torch."),
        "stack": net.stack,
    }


def model_differences(fitted: Mapping[str, Any], net: Network) -> list[str]:
    """How the model of these attributes is not this one. Without a fingerprint, its name and revision decide."""
    if not fitted["model"]:
        return ["on a model that it does not name"]
    name = Path(fitted["model"]).name
    has_the_name = _plain_name(fitted["model"]) == _plain_name(net.name)
    is_the_model = _has_the_weights(fitted, identity_of(net)) if "weights" in fitted else has_the_name
    lines = []
    if not is_the_model:
        lines.append(f"on other weights of {name}" if has_the_name else f"on another model, {name}")
    elif "weights" not in fitted and fitted.get("revision") and not _has_the_revision(fitted["revision"], net):
        lines.append(f"on the revision {fitted['revision']} of {name}")
    if fitted.get("stack", net.stack) != net.stack:
        lines.append(f"on the {fitted['stack']}, not the {net.stack}")
    return lines


def _plain_name(name: str) -> str:
    """Without its organisation or folders, and for one of TransformerLens's aliases, such as gpt2-small, the hub's."""
    from transformer_lens.supported_models import MODEL_ALIASES

    official = next((official for official, aliases in MODEL_ALIASES.items() if name in aliases), name)
    return Path(official).name.lower()


def _has_the_revision(revision: str, net: Network) -> bool:
    own = origin_of(net.model).revision or getattr(net.config, "_commit_hash", None)
    return own is not None and own == commit_of(net.name, revision)


def _has_the_weights(fitted: Mapping[str, Any], own: Mapping[str, str]) -> bool:
    if fitted.get("dtype") == own["dtype"] or "weights_rounded" not in fitted:
        return bool(fitted["weights"] == own["weights"])
    coarsest = {fitted["dtype"], own["dtype"]} & {"bfloat16", "float16"} or {"float32"}
    theirs = Record(fitted).weights_rounded
    ours = Record(own).weights_rounded
    return any(theirs[dtype] == ours[dtype] for dtype in coarsest)


def transferred(what: str, differences: Sequence[str], net: Network, transfer: bool) -> str:
    """What a result records of a lens or a probe that does not belong here, once the user has asked for that."""
    if not differences:
        return ""
    origin = f"The {what} was fitted {'; '.join(differences)}."
    if not transfer:
        raise TrajectoryError(
            f"{origin} It does not belong to {net.name} as that is run here. Run the model as the {what} was fitted, "
            f"or fit a new {what}. To carry it over on purpose, pass transfer=True."
        )
    return f"{origin} It was carried over on request."

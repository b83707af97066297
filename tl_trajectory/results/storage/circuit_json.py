"""Circuits in the JSON of EAP-IG and of the MIB benchmark. There, every query head has keys and values of its own."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, listing
from ..record import Record

SHARED = re.compile(r"(?P<layer>a\d+)\.kv(?P<head>\d+)(?P<input><[kv]>)")


def _query_heads(receivers: Sequence[str]) -> dict[str, list[str]]:
    """For each shared key or value, its names by query head."""
    n_queries = Counter(name.partition(".")[0] for name in receivers if name.endswith("<q>"))
    shared = [match for name in receivers if (match := SHARED.fullmatch(name))]
    n_shared = Counter((match["layer"], match["input"]) for match in shared)
    groups = {}
    for match in shared:
        size = n_queries[match["layer"]] // n_shared[match["layer"], match["input"]]
        heads = range(int(match["head"]) * size, (int(match["head"]) + 1) * size)
        groups[match[0]] = [f"{match['layer']}.h{head}{match['input']}" for head in heads]
    return groups


def with_shared_heads(names: Sequence[str], receivers: Sequence[str]) -> list[str]:
    """The names, with one for each whole group of query heads that share their keys or values."""
    groups = _query_heads(receivers)
    shared_by = {head: name for name, heads in groups.items() for head in heads}
    given = set(names)
    renamed = []
    for name in names:
        sender, _, receiver = name.partition("->")
        shared = shared_by.get(receiver)
        if shared and not given.issuperset(f"{sender}->{head}" for head in groups[shared]):
            raise TrajectoryError(
                f"{listing(groups[shared])} are one receiver, so {name!r} cannot be patched alone. "
                f"Name them all, or write {sender}->{shared}."
            )
        renamed.append(f"{sender}->{shared}" if shared else name)
    return renamed


def encode(found: xr.Dataset) -> bytes:
    """The file of a circuit. A score is minus the shift, so that an edge which helps has a positive one."""
    ends = [name.split("->") for name in found["edge"].values]
    groups = _query_heads(list(dict.fromkeys(receiver for _, receiver in ends)))
    edges: dict[str, object] = {}
    nodes = dict.fromkeys([*(sender for sender, _ in ends), "logits"], False)
    scores = -np.nan_to_num(found["mean_shift"].values)
    for (sender, receiver), score, is_kept in zip(ends, scores.tolist(), found["kept"].values.tolist(), strict=True):
        heads = groups.get(receiver, [receiver])
        edges |= {f"{sender}->{head}": {"score": score / len(heads), "in_graph": is_kept} for head in heads}
        if is_kept:
            nodes |= dict.fromkeys([sender, *(head.partition("<")[0] for head in heads)], True)
    content = {"cfg": Record(found).graph, "nodes": {name: {"in_graph": used} for name, used in nodes.items()}}
    return json.dumps(content | {"edges": edges}).encode()


def read(path: Path) -> tuple[list[str], dict[str, int]]:
    """The edges that are in the circuit, and the model's sizes."""
    try:
        content = json.loads(path.read_bytes())
        has_neurons = not all(map(all, _neuron_masks(content)))
        names = [] if has_neurons else [name for name, edge in content["edges"].items() if _is_in_graph(edge)]
        shape = {name: content["cfg"][name] for name in ("n_layers", "n_heads", "d_model") if name in content["cfg"]}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TrajectoryError(f"{path} is no circuit with cfg, nodes and edges, as EAP-IG writes: {error!r}") from None
    if not names:
        raise TrajectoryError(
            f"{path} {'keeps only some neurons of its nodes' if has_neurons else 'holds scores, but no circuit'}. "
            "Choose whole edges, and pass their names."
        )
    return names, shape


def _is_in_graph(part: bool | dict[str, Any]) -> bool:
    """Earlier versions of EAP-IG write a bare truth value."""
    return part if isinstance(part, bool) else bool(part["in_graph"])


def _neuron_masks(content: dict[str, Any]) -> list[list[bool]]:
    """Which neurons each of the circuit's nodes keeps. Files with bare truth values list them apart."""
    apart = content.get("neurons") or {}
    kept = {name: node for name, node in content["nodes"].items() if _is_in_graph(node)}
    return [(apart.get(name) if node is True else node.get("neurons")) or [] for name, node in kept.items()]

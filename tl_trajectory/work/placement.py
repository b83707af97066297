"""How many GPUs and threads each Ray worker gets."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import TrajectoryError, notify

APPLE_CHIP = re.compile(r"accelerator_type:M\d(-\w+)?")  # M1 or M3-Max, but not NVIDIA's M60

Resources = Mapping[str, float]


@dataclass(frozen=True)
class WorkerNeeds:
    """What the workers need.

    Attributes:
        device: The type of device that was asked for, such as ``"cpu"`` or ``"cuda"``; None for the best.
        spreads: Whether a worker spreads its model over all the GPUs that it gets.
    """

    workers: int
    device: str | None
    spreads: bool


def place(needs: WorkerNeeds, nodes: Sequence[Resources], may_grow: bool) -> tuple[int, int]:
    """Each worker's GPUs and threads in a cluster with these nodes, to which an autoscaler may add more."""
    gpus = _gpus_each(needs, [_gpus_of(node) for node in nodes], may_grow)
    hosts = [node for node in nodes if node.get("CPU") and _gpus_of(node) >= gpus] or nodes
    cpus = min(node.get("CPU") or 1 for node in hosts)
    workers_a_host = math.ceil(needs.workers / len(hosts))
    return gpus, max(1, int(cpus // workers_a_host))


def _gpus_of(node: Resources) -> int:
    """Ray counts Apple Silicon as one GPU, but its memory is the processor's and any number of workers share it."""
    return 0 if any(APPLE_CHIP.fullmatch(name) for name in node) else int(node.get("GPU", 0))


def _gpus_each(needs: WorkerNeeds, by_node: list[int], may_grow: bool) -> int:
    if needs.device in ("cpu", "mps"):
        return 0
    total = sum(by_node)
    if total == 0 and needs.device is None:
        if may_grow:
            notify(
                "The cluster shows no GPU, so the workers use CPUs. To make an autoscaler add GPUs, pass "
                "load={'device': 'cuda'}; 'cpu' ends this warning."
            )
        return 0
    if total < needs.workers:
        shortage = f"workers={needs.workers} needs a GPU each, but the cluster has {total}."
        if not (may_grow and needs.device):
            raise TrajectoryError(f"{shortage} If an autoscaler can add more, pass load={{'device': 'cuda'}}.")
        notify(f"{shortage} Waiting for an autoscaler to add more.")
        return 1
    if not needs.spreads:
        return 1
    # A worker's GPUs must all lie in one node.
    return max(n for n in range(1, max(by_node) + 1) if sum(gpus // n for gpus in by_node) >= needs.workers)

"""Timing contestants in turn, and printing what was measured."""

import ctypes
import gc
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from tl_trajectory.models.kernels import fastest_linear


@dataclass
class Measured:
    """One contestant's seconds and peak extra memory in each repeat, and its last result."""

    seconds: list[float] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)
    result: Any = None


def _wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


@contextmanager
def measuring(into: Measured) -> Iterator[None]:
    """Record the time, and the peak memory above the start: the GPU's if there is one, else the process's."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # or memory that an earlier contestant freed would hide this one's
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process = psutil.Process()
    done = threading.Event()
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    used = [torch.cuda.memory_allocated() if on_gpu else process.memory_info().rss]

    def watch() -> None:
        while not (on_gpu or done.wait(0.025)):
            used.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    _wait()
    began = time.perf_counter()
    try:
        yield
        _wait()
        into.seconds.append(time.perf_counter() - began)
    finally:
        done.set()
        watcher.join()
    into.megabytes.append(((torch.cuda.max_memory_allocated() if on_gpu else max(used)) - used[0]) / 1e6)


def race(
    contestants: Mapping[str, Callable[[], Any]], repeats: int, begun: Mapping[str, Measured] | None = None
) -> dict[str, Measured]:
    """Run all in turn, in alternating order, so that a drift of the machine falls on all alike.

    `begun` holds the first repeat of any contestants that have already run it.
    """
    found = {name: (begun or {}).get(name, Measured()) for name in contestants}
    for repeat in range(repeats):
        for name in list(contestants)[:: -1 if repeat % 2 else 1]:
            if len(found[name].seconds) == repeat:
                with measuring(found[name]):
                    found[name].result = contestants[name]()
    return found


def require_agreement(name: str, found: Any, wanted: Any, scale: float, dtype: torch.dtype) -> None:
    """Stop unless a contestant computed what the others did."""
    error = np.abs(np.asarray(found, float) - np.asarray(wanted, float)).max()
    if not error <= scale * (1e-4 if dtype.itemsize >= 4 else 5e-2):
        sys.exit(f"{name} differs by {error:.1e} on a scale of {scale:.1f}, so its time means nothing.")


def ratio(slow: Measured, fast: Measured) -> str:
    """The median of the repeats' ratios, and their range."""
    values = np.divide(slow.seconds, fast.seconds)
    return f"{np.median(values):.2f}× ({values.min():.2f}–{values.max():.2f})"


def print_race(title: str, found: Mapping[str, Measured], tokens: int, against: str) -> None:
    """A Markdown table of times relative to one contestant's."""
    print(f"\n{title}\n\n| | Seconds | Time against {against} | Tokens/s | Peak MB |\n|---|---|---|---|---|")
    for name, item in found.items():
        seconds = float(np.median(item.seconds))
        row = (
            name,
            f"{seconds:.3g}",
            ratio(item, found[against]),
            f"{tokens / seconds:,.0f}",
            f"{max(item.megabytes):.0f}",
        )
        print(f"| {' | '.join(row)} |", flush=True)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a square matrix product, over several sizes and, on a CPU, over torch's two kernels."""
    rates = []
    for n in (1024, 2048, 3072) if device.type == "cpu" else (4096, 8192, 16384):
        a = torch.randn(n, n, device=device, dtype=dtype)
        kernels = {"usual": partial(torch.mm, a, a), "fastest": partial(fastest_linear(a), a, a, None)}
        rates += [2 * n**3 / min(item.seconds) for item in race(kernels, 4).values()]
    return max(rates)


def hardware() -> str:
    """What this runs on."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.processor() or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"

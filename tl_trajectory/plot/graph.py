"""Where the nodes and edges of a circuit lie, in its figure and in the report."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import PchipInterpolator

from ..analysis.reporting.cells import ends_of
from ..results.schema import Array

# Half of the width and of the height that a node keeps free. Columns, and the nodes of one, are at least 1 apart.
REACH = 0.28
CLEARANCE = 0.33
LANE = 0.07  # between the edges that pass a node
LEAST_HEIGHT = 9
Place = tuple[int, float]


@dataclass(frozen=True)
class Drawing:
    """Each node's column and height, each edge's points over (point, 2), and the extent of them all."""

    nodes: dict[str, Place]
    routes: list[Array]
    n_columns: int
    bottom: float
    top: float


def drawing_of(edges: list[str]) -> Drawing:
    """No edge passes behind a node. Those that come first take the straightest ways."""
    ends = list(map(ends_of, edges))
    nodes = _places([(sender, receiver) for sender, receiver, _ in ends])
    columns, heights = np.array(list(nodes.values())).T
    lanes = np.arange(-1.2, heights.max() + 1.2, LANE)
    # Over (column, lane): how dear it is to pass there.
    tolls = np.zeros((int(columns.max()) + 1, len(lanes)))
    for column, height in nodes.values():
        tolls[column, np.abs(lanes - height) <= CLEARANCE] = np.inf
    routes = []
    for sender, receiver, letter in ends:
        column, height = nodes[receiver]
        routes.append(_route(nodes[sender], (column, height + {"q": 0.14, "k": -0.14}.get(letter, 0)), lanes, tolls))
    drawn = np.concatenate(routes)[:, 1]
    return Drawing(nodes, routes, len(tolls), drawn.min() - 0.5, drawn.max() + 0.5)


def _depth(node: str) -> float:
    """Within a block, attention comes before the MLP."""
    if node in ("input", "logits"):
        return -1 if node == "input" else np.inf
    return int(re.findall(r"\d+", node)[0]) + 0.5 * node.startswith("MLP")


def _places(pairs: list[tuple[str, str]]) -> dict[str, Place]:
    """A column for each depth that is used. MLPs lie on the lowest line, and heads above it, near their senders."""
    by_depth = defaultdict(list)
    for node in sorted({node for pair in pairs for node in pair}):
        by_depth[_depth(node)].append(node)
    height = max(LEAST_HEIGHT, 1.2 * max(map(len, by_depth.values())))
    places: dict[str, Place] = {}
    for column, (depth, nodes) in enumerate(sorted(by_depth.items())):
        if nodes[0].startswith("MLP") or not 0 <= depth < np.inf:
            places[nodes[0]] = (column, 0 if nodes[0].startswith("MLP") else height / 3)
            continue
        pull = {node: np.mean([places[start][1] for start, end in pairs if end == node] or [height]) for node in nodes}
        for row, node in enumerate(sorted(nodes, key=pull.__getitem__)):
            places[node] = (column, 1 + height * (row + 0.5) / len(nodes))
    return places


def _route(start: Place, end: Place, lanes: Array, tolls: Array) -> Array:
    """A smooth curve, which runs level through the nearest free lane wherever it would meet a node."""
    stops = dict([start, end])
    while True:
        knots = np.array([(column + side, stops[column]) for column in sorted(stops) for side in (-REACH, REACH)])
        curve = PchipInterpolator(*knots.T)
        for column in sorted(set(range(start[0], end[0])) - stops.keys()):
            low, high = np.sort(curve([column - REACH, column + REACH]))
            if np.isinf(tolls[column, (lanes > low - LANE) & (lanes < high + LANE)]).any():
                lane = np.argmin(np.abs(lanes - curve(column)) + tolls[column])
                tolls[column, lane] += 3 * LANE
                stops[column] = lanes[lane]
                break
        else:
            x = np.linspace(start[0], end[0], 16 * (end[0] - start[0]) + 1)
            return np.c_[x, curve(x)]

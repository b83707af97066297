"""Circuit files in the forms that versions of EAP-IG write."""

import json

import pytest

import tl_trajectory as tlt
from tl_trajectory.results.storage import circuit_json

SHAPE = {"n_layers": 4, "n_heads": 4, "d_model": 2}
EDGES = {"input->m0": {"in_graph": True}, "m0->logits": {"in_graph": True}, "m1->logits": {"in_graph": False}}
NODES = {"input": True, "m0": True, "m1": False, "logits": True}


def read(tmp_path, **content):
    (tmp_path / "circuit.json").write_text(json.dumps({"cfg": SHAPE, **content}))
    return circuit_json.read(tmp_path / "circuit.json")


@pytest.mark.parametrize("more", [{}, {"neurons": {"m0": [True, True], "m1": [False, False], "input": None}}])
def test_nodes_may_be_truth_values(tmp_path, more):
    assert read(tmp_path, nodes=NODES, edges=EDGES, **more) == (["input->m0", "m0->logits"], SHAPE)


@pytest.mark.parametrize(
    "content",
    [
        {"nodes": NODES, "edges": EDGES, "neurons": {"m0": [True, False]}},
        {"nodes": {"m0": {"in_graph": True, "neurons": [1, 0]}}, "edges": EDGES},
        {"nodes": {"m0": {"in_graph": True, "neurons": [1, 0]}}},
    ],
)
def test_a_circuit_of_neurons_is_refused_as_such(tmp_path, content):
    with pytest.raises(tlt.TrajectoryError, match="keeps only some neurons"):
        read(tmp_path, **content)

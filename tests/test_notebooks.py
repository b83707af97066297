"""The notebooks run at a small size, quietly, and are committed with their figures."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

SMALL = {
    "1_tour": 'MODEL, LIMIT = "distilbert/distilgpt2", 6',
    "2_shape_of_wisdom": 'MODEL, LIMIT, SPANS, ORDERS = "google/flan-t5-small", 24, 2, 4',
    "3_logit_trajectory": 'MODEL, LIMIT, SEEDS = "distilbert/distilgpt2", 48, [0]',
    "4_causal_ablations": 'MODEL, LIMIT, CIRCUIT = "distilbert/distilgpt2", 6, {4: [6, 9]}',
    "5_answers_and_lenses": 'MODEL, LIMIT, TEXTS = "distilbert/distilgpt2", 8, 8',
    "6_patching_maps": 'MODEL, PAIRS = "distilbert/distilgpt2", 3',
    "7_chains_of_thought": 'MODEL, PUZZLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 2',
    "8_circuits": 'MODEL, PAIRS, SIZE, BATCHES = "distilbert/distilgpt2", 15, 20, 2',
    "9_steering": 'MODEL, LAYERS, DOSES, ROWS = "distilbert/distilgpt2", [3], [-2], 2',
}


def outputs(notebook):
    """For each code cell, its noise and its number of figures."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    noise = [out.text for cell in cells for out in cell.outputs if out.output_type == "stream"]
    figures = [
        (sum("image/png" in out.get("data", {}) for out in cell.outputs), cell.source.count("tlt.plot."))
        for cell in cells
    ]
    return noise, [drawn for drawn, _ in figures] == [asked for _, asked in figures]


@pytest.mark.parametrize("name", SMALL)
def test_notebook(name, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks" / f"{name}.ipynb", 4)
    assert outputs(notebook) == ([], True)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source = SMALL[name]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    noise, one_figure_a_plot = outputs(notebook)
    # At this size the small models may rightly be told that they are not doing the task.
    assert [text for text in noise if "TrajectoryWarning" not in text] == [] and one_figure_a_plot

"""The last layer equals lm-evaluation-harness, item by item, on published models and data."""

import json
from functools import cache
from itertools import islice

import datasets
import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks.hellaswag.utils import process_docs

import tl_trajectory as tlt

DECODER = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"  # not flan-T5, whose own unembedding the harness overwrites with its embeddings
N = 50
# In float32, the harness's own softmax is off by more than the tolerance on long answers, on some processors.
harness_of = cache(lambda name: HFLM(name, device="cpu", dtype="float32", softmax_dtype="float64", batch_size=8))


def rows(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in islice(lines, N)]


def harness(name, pairs):
    requests = [Instance("loglikelihood", {}, (context, f" {answer}"), 0) for context, answer in pairs]
    return np.array(harness_of(name).loglikelihood(requests, disable_tqdm=True)).T


def items(data, task):
    if task == "arc":
        questions = [row["question"] for row in rows(data / "arc" / "ARC-Easy-Dev.jsonl")]
        return [(f"Question: {q['stem']}\nAnswer:", [choice["text"] for choice in q["choices"]]) for q in questions]
    if task == "piqa":
        return [
            (f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]])
            for row in rows(data / "piqa" / "valid.jsonl")
        ]
    return [("", [row["sentence_good"], row["sentence_bad"]]) for row in rows(next((data / "blimp").glob("*.jsonl")))]


@pytest.mark.parametrize(("name", "task"), [(DECODER, "arc"), (DECODER, "piqa"), (DECODER, "blimp"), (T5, "arc")])
def test_whole_answers(load, data, name, task):
    asked = items(data, task)
    prompts = [tlt.Prompt.cloze(*item) for item in asked]
    if task == "arc":
        prompts = tlt.read_prompts(data / "arc" / "ARC-Easy-Dev.jsonl", score_by="texts", first=N)
    if name == T5:  # its tokenizer has no braces, so such an answer is refused
        asked, prompts = zip(*(own for own in zip(asked, prompts, strict=True) if "{" not in str(own[0])), strict=True)
    final = tlt.trace(load(name), prompts, keep=()).score.values[:, -1]
    wanted, _ = harness(name, [(context, choice) for context, choices in asked for choice in choices])
    np.testing.assert_allclose(final[~np.isnan(final)], wanted, rtol=0, atol=1e-3)


def test_open_answers(load, data):
    pairs = [row["text"].rsplit(" ", 1) for row in rows(data / "lambada" / "lambada_test.jsonl")]
    run = tlt.trace(load(DECODER), [tlt.Prompt(context, answer=word) for context, word in pairs], keep=())
    wanted, is_greedy = harness(DECODER, pairs)
    np.testing.assert_allclose(run.answer_log_probability[:, -1], wanted, rtol=0, atol=1e-3)
    assert run.correct.values.tolist() == (is_greedy == 1).tolist() and is_greedy.any()


@pytest.mark.parametrize("name", [DECODER, T5])
def test_hellaswag_rows_with_markers(load, name):
    """Where a marker opened an ending or closed the context, the harness is left with two spaces."""
    plain = ["Fill the pot.", "sing to it", "2 cups are enough."]
    marked = ["[title] Fill the pot.", "[substeps] Wait. [title] Pour it.", "2 cups are enough."]
    contexts = ["[header] How to brew tea [title] Boil water. [step] Stir it.", "Stir it. [title]", "Count to 3"]
    asked = [
        {"activity_label": "Tea", "ctx_a": context, "ctx_b": "", "endings": endings, "label": "0"}
        for context in contexts
        for endings in (plain, marked)
    ]
    documents = process_docs(datasets.Dataset.from_list(asked))
    wanted, _ = harness(name, [(row["query"], choice) for row in documents for choice in row["choices"]])
    run = tlt.trace(load(name), tlt.read_prompts(asked, score_by="texts"), keep=())
    np.testing.assert_allclose(run.score[:, -1].values.ravel(), wanted, rtol=0, atol=1e-3)

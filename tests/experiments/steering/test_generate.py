"""Completions equal a plain hooked loop on the Hugging Face model, which runs one prompt at a time and has no cache."""

import numpy as np
import pytest
import torch
from oracle import close, first, oracle_of, with_first

import tl_trajectory as tlt
from tl_trajectory.engine.generation import Writer
from tl_trajectory.engine.sampling import Sampling

TEXTS = ["Mary is the", "What is 1+1? It is, as all who count say,", "John said no to"]
PROMPTS = [tlt.Prompt(text, spans={"name": text[:4]}, id=text) for text in TEXTS]
VECTOR = torch.linspace(-3, 3, 32)
UNIT = VECTOR / VECTOR.norm()
N = 10


def looped(oracle, text, part, change):
    """`change` takes an activation over (position, d) and the prompt's last position, and works in place."""
    ids, new = oracle.ids(text), []
    last = 0 if oracle.kind == "t5" else ids.shape[1] - 1

    def hook(module, args, output):
        values = first(output).clone()
        change(values[0], last, args[0][0] if args else None)
        return with_first(output, values)

    with torch.no_grad(), oracle.module(1, part).register_forward_hook(hook):
        while len(new) < N and 2 not in new:
            inputs = dict(input_ids=torch.cat([ids, torch.tensor([new], dtype=torch.long)], 1))
            inputs = dict(input_ids=ids, decoder_input_ids=torch.tensor([[0, *new]])) if oracle.kind == "t5" else inputs
            new.append(int(oracle.model(**inputs, use_cache=False).logits[0, -1].argmax()))
    return [token for token in new if token != 2]


def ids_of(result):
    return [row[row >= 0].tolist() for row in result.new_id.values]


def cases(oracle):
    mean = torch.stack([oracle.run(text)["mlp"][1] for text in TEXTS]).mean(0)
    return {
        "none": ([], "mlp", lambda x, last, before: None),
        "steer": (tlt.Steer(VECTOR, [1]), "residual", lambda x, last, before: x[last:].add_(VECTOR)),
        "steer all": (tlt.Steer(VECTOR, [1], position="all"), "residual", lambda x, last, before: x.add_(VECTOR)),
        "project": (
            tlt.ProjectOut(VECTOR, [1], position="all"),
            "residual",
            lambda x, last, before: x.sub_((x @ UNIT)[:, None] * UNIT),
        ),
        "zeros": (tlt.Ablate("mlp", [1]), "mlp", lambda x, last, before: x[last:].zero_()),
        "mean": (tlt.Ablate("mlp", [1], reference=PROMPTS), "mlp", lambda x, last, before: x[last:].copy_(mean)),
        "skip": (tlt.SkipBlocks([1]), "residual", lambda x, last, before: x.copy_(before)),
    }


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3_5", "lfm2", "t5"])
def test_edits_go_on_at_new_tokens(load, folder, family):
    model, oracle = load(family), oracle_of(folder(family))
    name = f"{'decoder_' * (family == 't5')}blocks.1.hook_mlp_out"
    hooks = {
        "hook": (tlt.Hook(name, lambda x, hook: -x), "mlp", lambda x, last, before: x.neg_()),
        "hook there": (
            tlt.Hook(name, lambda x, hook: -x, position="decision"),
            "mlp",
            lambda x, last, before: x[last:].neg_(),
        ),
    }
    for case, (edits, part, change) in (cases(oracle) | hooks).items():
        written = tlt.generate(model, PROMPTS, edits=edits, max_new_tokens=N)
        assert ids_of(written) == [looped(oracle, text, part, change) for text in TEXTS], case
    assert tlt.check(model).supported["cache"]
    assert written.completion.values.tolist() == [oracle.tokenizer.decode(ids) for ids in ids_of(written)]
    assert written.hit_limit.values.tolist() == [len(ids) == N for ids in ids_of(written)]


def test_edits_of_the_prompt_stay_there(model, folder):
    oracle = oracle_of(folder("llama"))
    source = oracle.run("John is", whole=True)["residual"][1, 1]
    for edit, change in (
        (tlt.Substitute("residual", [1], "John is", position=1), lambda x, last, before: x[1].copy_(source)),
        (tlt.Steer(VECTOR, [1], position="name"), lambda x, last, before: x[1].add_(VECTOR)),
    ):
        assert ids_of(tlt.generate(model, PROMPTS, edits=edit, max_new_tokens=N)) == [
            looped(oracle, text, "residual", change) for text in TEXTS
        ]


def test_a_masked_span_stays_hidden(model, folder):
    oracle = oracle_of(folder("llama"))
    wanted = []
    for text in TEXTS:
        ids = oracle.ids(text)
        for _ in range(N):
            inputs = dict(
                attention_mask=(torch.arange(ids.shape[1]) != 1)[None], position_ids=torch.arange(ids.shape[1])[None]
            )
            ids = torch.cat([ids, oracle.model(ids, **inputs).logits[:, -1:].argmax(-1)], 1)
        wanted.append(ids[0, -N:].tolist())
    assert ids_of(tlt.generate(model, PROMPTS, edits=tlt.MaskSpan("name"), max_new_tokens=N)) == wanted


@pytest.mark.parametrize(
    "edit",
    [
        tlt.Substitute("mlp", [1], "John is"),
        tlt.Ablate("mlp", [1], reference=PROMPTS, position="all", align="end"),
        tlt.Circuit(["m0"], "John is", align="end"),
    ],
)
def test_an_edit_with_nothing_for_new_tokens_is_refused_by_name(model, edit):
    with pytest.raises(tlt.TrajectoryError, match=f"{type(edit).__name__}.* has no meaning for new tokens"):
        tlt.generate(model, PROMPTS, edits=edit)


def test_samples_follow_their_seed_and_not_the_batch(model):
    together, alone, other = (
        tlt.generate(model, some, max_new_tokens=N, temperature=1, seed=seed)
        for some, seed in ((PROMPTS, 1), (PROMPTS[2:], 1), (PROMPTS, 2))
    )
    assert ids_of(together)[2:] == ids_of(alone) and ids_of(together) != ids_of(other)
    table = tlt.summary({"one": together, "two": other})
    assert list(table) == ["text", "one", "two"] and table.loc[TEXTS[1], "two"].startswith(other.completion.values[1])


def test_a_sampled_run_resumes_with_the_same_texts(model, tmp_path, monkeypatch):
    prompts = [f"Is {number} odd?" for number in range(30)]
    arguments = dict(edits=tlt.Steer(VECTOR, [1]), max_new_tokens=N, temperature=1)
    wanted, real, written = tlt.generate(model, prompts, **arguments), Writer.write, []

    def killed(self, jobs, tick):
        written.extend(jobs)
        if 4 < len(written) < 30:
            written.extend([None] * (100 - len(jobs)))
            raise KeyboardInterrupt
        return real(self, jobs, tick)

    monkeypatch.setattr(Writer, "write", killed)
    with pytest.raises(KeyboardInterrupt):
        tlt.generate(model, prompts, out=tmp_path, batch_tokens=8, **arguments)
    assert tlt.generate(model, prompts, out=tmp_path, **arguments).completion.equals(wanted.completion)
    assert 130 < len(written) <= 134  # each prompt once, and a few as a check
    close(tlt.load(tmp_path).log_probability, wanted.log_probability)


def test_chains_are_written_under_edits_on_request(model, questions):
    edit, asked = tlt.Ablate("mlp", [1]), questions[0].text.removesuffix("Answer:")
    texts = [tlt.generate(model, asked, edits=edits, max_new_tokens=N).completion.item() for edits in ([], edit)]
    assert texts[0] != texts[1]
    for write_edited, text in zip((False, True), texts, strict=True):
        steps = tlt.trace_steps(model, questions[0], max_new_tokens=N, edits=edit, write_edited=write_edited)
        assert text.strip() in steps.text.values[-1]


def test_a_chain_stops_behind_its_cue(model, questions, monkeypatch):
    reply = tlt.tokenize(model, "So. Hm.\nAnswer: B\nQuestion: and so on", bos=False).ids[0]
    fed = iter(reply)
    monkeypatch.setattr(Sampling, "choose", lambda self, log_p, streams: (next(fed)[None], torch.ones(1)))
    assert tlt.trace_steps(model, questions[0]).sentence.values.tolist() == ["", "So.", "Hm."]
    assert tlt.tokenize(model, "Question: and so on", bos=False).ids[0].tolist() == np.array(list(fed)).tolist()

"""Features of real sae-lens objects, against edits and terms by hand on the plain Hugging Face model."""

from functools import cache

import numpy as np
import pytest
import sae_lens
import torch
from oracle import close, first, margin, oracle_of
from sae_lens.saes.sae import SAEMetadata

import tl_trajectory as tlt

PROMPT = tlt.Prompt("What is 1+1? It is", ["yes", "no"], "yes")
SOURCE = "What is 2+3? It is"
CORPUS = ["Mary is the sum of all. " * 3, "What is 12+7? It is 19.", "John said yes, and then no.", PROMPT.text]
STREAM = dict(hook_name="blocks.1.hook_resid_post")
KINDS = {
    "standard": ("StandardSAE", {}, STREAM),
    "normalising": ("StandardSAE", dict(normalize_activations="layer_norm"), STREAM),
    "jumprelu": ("JumpReLUSAE", {}, STREAM),
    "topk": ("TopKSAE", dict(k=12), STREAM),
    "transcoder": (
        "Transcoder",
        dict(d_out=32, apply_b_dec_to_input=False),
        dict(hook_name="blocks.1.mlp.hook_in", hook_name_out="blocks.1.hook_mlp_out"),
    ),
}


def module_of(oracle, kind):
    return oracle.module(1, "mlp" if kind == "transcoder" else "residual")


def read_of(kind, args, output):
    return args[0] if kind == "transcoder" else first(output)


def seen(oracle, kind, text):
    held = []
    oracle.run(
        text,
        hooks=[(module_of(oracle, kind), lambda m, args, out: held.extend([read_of(kind, args, out), first(out)]))],
    )
    return held[0][0], held[1][0]


@cache
def trained(kind, oracle):
    name, settings, metadata = KINDS[kind]
    torch.manual_seed(0)
    sae = getattr(sae_lens, name)(
        getattr(sae_lens, f"{name}Config")(d_in=32, d_sae=40, metadata=SAEMetadata(**metadata), **settings)
    )
    read, written = (torch.cat(own) for own in zip(*(seen(oracle, kind, text) for text in CORPUS), strict=True))
    optimizer = torch.optim.Adam(sae.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        (sae.decode(sae.encode(read)) - (written if kind == "transcoder" else read)).square().mean().backward()
        optimizer.step()
    if kind == "jumprelu":
        sae.threshold.data.fill_(0.3)
    return sae.requires_grad_(False)


def by_hand(oracle, kind, change):
    sae = trained(kind, oracle)

    def hook(module, args, output):
        read = read_of(kind, args, output)[0]
        return first(output) + sae.decode(change(sae.encode(read))) - sae.decode(sae.encode(read))

    logits = oracle.run(PROMPT.text, hooks=[(module_of(oracle, kind), hook)])["logits"].numpy()
    return margin(oracle.option_scores(logits, PROMPT), 0)


@pytest.fixture
def oracle(folder):
    return oracle_of(folder("llama"))


@pytest.mark.parametrize("kind", KINDS)
def test_cells_and_edits(model, oracle, kind):
    sae = trained(kind, oracle)
    features, numbers = tlt.Features(sae), torch.arange(40)
    source = sae.encode(seen(oracle, kind, SOURCE)[0])
    plain = by_hand(oracle, kind, lambda own: own)
    grid = tlt.patch_sweep(model, PROMPT, features, sources=SOURCE, over="feature")
    wanted = [by_hand(oracle, kind, lambda own, n=n: torch.where(numbers == n, source, own)) for n in range(40)]
    close(grid["shift"][0, 0], np.array(wanted) - plain, 1e-3)
    estimated = tlt.patch_sweep(model, PROMPT, features, sources=SOURCE, over="feature", method="gradient", audit=0)
    nudged = [by_hand(oracle, kind, lambda own, n=n: own + 0.01 * (numbers == n) * (source - own)) for n in range(40)]
    close(estimated["shift"][0, 0], 100 * (np.array(nudged) - plain), 0.03)
    edits = {
        tlt.Ablate(features, range(20), position="all"): lambda own: own * (numbers >= 20),
        tlt.Steer({7: 4.0}, component=features, position="all"): lambda own: own + 4.0 * (numbers == 7),
    }
    for edit, change in edits.items():
        close(tlt.trace(model, PROMPT, edits=edit).margin[0, -1], by_hand(oracle, kind, change))


@pytest.mark.parametrize("kind", ["standard", "jumprelu", "topk", "transcoder"])
def test_terms_the_error_and_the_variance(model, oracle, kind):
    sae = trained(kind, oracle)
    run = tlt.trace(model, PROMPT, keep=tlt.Features(sae))
    read, written = seen(oracle, kind, PROMPT.text)
    last = oracle.run(PROMPT.text)
    best = [max(oracle.group(option), key=lambda token: last["logits"][token]) for option in PROMPT.options]
    scale = (last["residual"][-1].square().mean() + oracle.config.rms_norm_eps).sqrt()
    direction = (
        (oracle.unembed.weight[best[0]] - oracle.unembed.weight[best[1]]) * oracle.norm.weight / scale
    ).detach()
    active = sae.encode(read)
    error = written - sae.decode(active)
    close(run.feature_activation[0], active[-1])
    close(run.feature_term[0], active[-1] * (sae.W_dec @ direction))
    close([run.feature_bias_term[0], run.feature_error_term[0]], [sae.b_dec @ direction, error[-1] @ direction])
    error, spread = (own - own.mean(-1, keepdim=True) for own in (error[1:], written[1:] - written[1:].mean(0)))
    close(run.attrs["variance_explained"], 1 - error.square().sum() / spread.square().sum())


def test_another_site_or_width_is_refused(model, oracle):
    sae = trained("standard", oracle)
    assert tlt.Features(sae, "residual_pre", 2).layer == 2
    with pytest.raises(tlt.TrajectoryError, match="configuration names blocks.1.hook_resid_post"):
        tlt.Features(sae, "mlp", 1)
    narrow = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=16, d_sae=40))
    with pytest.raises(tlt.TrajectoryError, match="does not fit the 32 numbers"):
        tlt.trace(model, PROMPT, keep=tlt.Features(narrow, "mlp", 1))


@pytest.mark.parametrize("of", ["neuron", "feature"])
def test_describe_units(model, oracle, of):
    sae, projection = trained("standard", oracle), oracle.blocks[1].mlp.down_proj
    activations = []
    for text in CORPUS:
        if of == "feature":
            activations.append(sae.encode(seen(oracle, "standard", text)[0])[1:, 5])
        else:
            oracle.run(text, pre_hooks=[(projection, lambda module, args: activations.append(args[0][0, 1:, 5]))])
    described = tlt.describe_units(
        model, CORPUS, *((tlt.Features(sae), [5]) if of == "feature" else ("mlp", {1: [5]})), n=3
    )
    unit = described.isel(unit=0)
    peaks = torch.stack([own.max() for own in activations]).topk(3)
    close(unit.activation, peaks.values)
    close(unit.firing_share, (torch.cat(activations) > 0).float().mean())
    best = peaks.indices[0]
    assert unit.token.sel(offset=0, rank=0) == oracle.tokenizer.decode(
        oracle.ids(CORPUS[best])[0, 1 + activations[best].argmax()]
    )
    rates = (
        oracle.unembed.weight @ (oracle.norm.weight * (sae.W_dec[5] if of == "feature" else projection.weight[:, 5]))
    ).detach()
    close(unit.promotion, (rates - rates.mean()).topk(3).values, 1e-3)
    assert unit.suppressed[0] == oracle.tokenizer.decode(rates.argmin())


def test_shaded_text_stays_text(model):
    page = tlt.describe_units(model, ["<b>x", "<i>y"], "mlp", {1: [5]})._repr_html_()
    assert "&lt;" in page and "<i>" not in page and "<s>" not in page

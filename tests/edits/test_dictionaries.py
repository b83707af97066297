"""A dictionary runs as it was trained: against sae-lens's own forward pass on the plain Hugging Face model."""

import copy
from types import SimpleNamespace

import pytest
import sae_lens
import torch
from oracle import close, first, margin, oracle_of
from sae_lens.saes.sae import SAEMetadata

import tl_trajectory as tlt

pytestmark = pytest.mark.filterwarnings("ignore:\\s*This SAE has non-empty")
PROMPT = tlt.Prompt("What is 1+1? It is", ["yes", "no"], "yes")
SOURCE = "What is 2+3? It is"
CENTRED = {"center_writing_weights": True}
USES = {
    "keep": lambda model, own, **options: tlt.trace(model, PROMPT, keep=own, **options),
    "ablate": lambda model, own, **options: tlt.trace(model, PROMPT, edits=tlt.Ablate(own, [1]), **options),
    "steer": lambda model, own, **options: tlt.trace(
        model, PROMPT, edits=tlt.Steer({1: 1.0}, component=own), **options
    ),
    "tokens": lambda model, own, **options: tlt.trace_tokens(model, SOURCE, keep=own, **options),
    "map": lambda model, own, **options: tlt.patch_sweep(model, PROMPT, own, sources=SOURCE, over="feature", **options),
    "units": lambda model, own, **options: tlt.describe_units(model, [SOURCE], own, [1], n=1, **options),
    "generate": lambda model, own, **options: tlt.generate(
        model, SOURCE, edits=tlt.Ablate(own, [1]), max_new_tokens=1, **options
    ),
    "hooks": lambda model, own, **options: tlt.Ablate(own, [1]).hooks(model, PROMPT, **options),
    "hooks for any batch": lambda model, own, **options: tlt.Ablate(own, [1]).hooks(model, **options),
}


def lossless(dtype="float32", hook_name="blocks.1.hook_resid_post", **metadata):
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(32, 32))[0].bfloat16()
    config = sae_lens.StandardSAEConfig(32, 64, dtype, metadata=SAEMetadata(hook_name=hook_name, **metadata))
    sae = sae_lens.StandardSAE(config).requires_grad_(False)
    sae.W_enc.copy_(torch.cat([basis, -basis], 1))
    sae.W_dec.copy_(sae.W_enc.T)
    return sae


def transcoder(kind="Transcoder", layer=1, reads="mlp.hook_in", **loading):
    torch.manual_seed(0)
    site = {"hook_name": f"blocks.{layer}.{reads}", "hook_name_out": f"blocks.{layer}.hook_mlp_out"}
    metadata = SAEMetadata(**site, model_from_pretrained_kwargs=loading)
    config = getattr(sae_lens, f"{kind}Config")(32, 40, d_out=32, apply_b_dec_to_input=False, metadata=metadata)
    return getattr(sae_lens, kind)(config).requires_grad_(False)


def through(oracle, module, ids=PROMPT.text):
    """A module's input and output, over (position, d)."""
    held = []
    oracle.run(ids, hooks=[(module, lambda module, args, output: held.extend([args[0][0], first(output)[0]]))])
    return held


def ablated(oracle, module, change, ids=PROMPT.text):
    """The final margin with `change(input, output)` added to a module's output."""
    hook = (module, lambda module, args, output: first(output) + change(args[0], first(output)))
    return margin(oracle.option_scores(oracle.run(ids, hooks=[hook])["logits"].numpy(), PROMPT), 0)


def without_first(sae, read):
    return -sae.encode(read)[..., :20] @ sae.W_dec[:20]


def final_margin(model, sae, **options):
    edit = tlt.Ablate(tlt.Features(sae), range(20), position="all")
    return tlt.trace(model, PROMPT, edits=edit, **options).margin[0, -1]


@pytest.mark.parametrize("wanted", [True, False])
def test_bos_is_fed_as_in_training(model, folder, wanted):
    oracle = oracle_of(folder("llama"))
    tokenizer = copy.deepcopy(oracle.tokenizer)
    tokenizer.add_bos_token = not wanted
    assert (tokenizer.encode("a")[0] == 1) != wanted
    ids = torch.tensor([[1] * wanted + tokenizer.encode(PROMPT.text, add_special_tokens=False)])
    sae = lossless(prepend_bos=wanted)
    features = tlt.Features(sae)
    block = oracle.blocks[1]
    active = sae.encode(through(oracle, block, ids)[1])
    close(USES["keep"](model, features, tokenizer=tokenizer).feature_activation[0], active[-1])
    described = tlt.describe_units(model, [PROMPT.text], features, range(64), n=1, tokenizer=tokenizer)
    close(described.activation[:, 0], active[1:].amax(0))
    right = ablated(oracle, block, lambda _, output: without_first(sae, output), ids)
    close(final_margin(model, sae, tokenizer=tokenizer), right)
    with pytest.warns(tlt.TrajectoryWarning, match="not the edits' alone"):
        tlt.compare(tlt.trace(model, PROMPT, tokenizer=tokenizer), USES["ablate"](model, features, tokenizer=tokenizer))
    with pytest.raises(tlt.TrajectoryError, match=f"bos={wanted}"):
        USES["hooks"](model, features, tokens=tlt.tokenize(model, PROMPT, bos=not wanted).ids)


@pytest.mark.parametrize("use", USES)
def test_every_use_checks_the_model_the_bos_and_the_fit(model, use):
    with pytest.raises(tlt.TrajectoryError, match="bos=True"):
        USES[use](model, tlt.Features(lossless(prepend_bos=True)), bos=False)
    sae = lossless(model_name="gpt2-small", prepend_bos=False)
    with pytest.raises(tlt.TrajectoryError, match="another model, gpt2-small.*transfer=True"):
        USES[use](model, tlt.Features(sae))
    sae.W_dec.mul_(-5)
    with pytest.warns(tlt.TrajectoryWarning, match="explains only -"):
        result = USES[use](model, tlt.Features(sae), transfer=True)
    if not use.startswith("hooks"):
        assert result.attrs["variance_explained"] < -30
        assert "gpt2-small" in result.attrs["transfer"] and "BOS" not in result.attrs["transfer"]


def test_an_alias_names_the_model_and_a_revision_must_be_its_own(load):
    assert "transfer" not in USES["keep"](load("gpt2"), tlt.Features(lossless(model_name="gpt2-small"))).attrs
    with pytest.raises(tlt.TrajectoryError, match="revision step1"):
        USES["keep"](load("gpt2"), tlt.Features(lossless(model_from_pretrained_kwargs={"revision": "step1"})))


@pytest.fixture(scope="module")
def processed(folder):
    model = tlt.load_model(folder("gpt2"))
    model.enable_compatibility_mode(disable_warnings=True)
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama", "processed"])
def test_the_stream_is_centred_only_ahead_of_layer_norms(load, folder, processed, family):
    model = processed if family == "processed" else load(family)
    oracle = oracle_of(folder(family.replace("processed", "gpt2")))
    sae = lossless(model_from_pretrained_kwargs=CENTRED)

    def change(_, output):
        return without_first(sae, output if family == "llama" else output - output.mean(-1, keepdim=True))

    close(final_margin(model, sae), ablated(oracle, oracle.blocks[1], change))


@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize(
    ("reads", "loading"), [("mlp.hook_in", CENTRED), ("mlp.hook_in", {"fold_ln": True}), ("hook_resid_mid", {})]
)
def test_a_transcoder_reads_what_it_was_trained_on(load, folder, processed, layer, reads, loading):
    oracle = oracle_of(folder("gpt2"))
    block = oracle.blocks[layer]
    stream, read = through(oracle, block.ln_2)
    if "fold_ln" in loading:
        read = torch.nn.functional.layer_norm(stream, [32], eps=block.ln_2.eps)
    if reads == "hook_resid_mid":
        read = stream
    sae = transcoder(layer=layer, reads=reads, **loading)
    for model in [load("gpt2"), processed][: 1 + ("fold_ln" in loading)]:
        with pytest.warns(tlt.TrajectoryWarning, match="explains only"):
            close(USES["keep"](model, tlt.Features(sae)).feature_activation[0], sae.encode(read)[-1])
            close(final_margin(model, sae), ablated(oracle, block.mlp, lambda *_: without_first(sae, read)))
            grid = USES["map"](model, tlt.Features(sae), positions="decision")
            close(grid["shift"], USES["map"](model, tlt.Features(sae), positions="decision", layout="plain")["shift"])


def test_processed_weights_are_refused_unless_it_was_trained_on_them(processed):
    plain = SimpleNamespace(encode=lambda x: x, decode=lambda f: f)
    for features in (tlt.Features(lossless()), tlt.Features(transcoder()), tlt.Features(plain, "residual", 1)):
        with pytest.raises(tlt.TrajectoryError, match="folded or centred.*transfer=True"):
            USES["ablate"](processed, features)


def test_a_skip_connection_belongs_to_the_reconstruction(model, folder):
    oracle = oracle_of(folder("llama"))
    read, written = through(oracle, oracle.blocks[1].mlp)
    sae = transcoder("SkipTranscoder")
    sae.W_dec.mul_(0.01)
    sae.W_skip.copy_((torch.linalg.pinv(read.double()) @ (written - sae(read)).double()).T)
    close(sae(read), written)
    run = USES["keep"](model, tlt.Features(sae))
    close([run.attrs["variance_explained"], run.feature_error_term[0]], [1, 0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_give_the_shifts_of_their_float32_copy(model, folder, dtype):
    oracle = oracle_of(folder("llama"))
    narrow = lossless(dtype)
    wide = copy.deepcopy(narrow).float()
    close(final_margin(model, narrow), ablated(oracle, oracle.blocks[1], lambda _, output: without_first(wide, output)))
    assert narrow.W_dec.dtype == getattr(torch, dtype)


@pytest.mark.parametrize(("alias", "name"), [("hook_out", "hook_resid_post"), ("mlp.hook_out", "hook_mlp_out")])
def test_the_bridges_own_hook_names(model, alias, name):
    close(*(final_margin(model, lossless(hook_name=f"blocks.1.{own}")) for own in (alias, name)))


def test_what_cannot_run_is_refused_as_such(model, load):
    for hook_name in ("blocks.1.attn.hook_z", "blocks.1.hook_resid_mid", "blocks.1.ln2.hook_normalized", "hook_embed"):
        with pytest.raises(tlt.TrajectoryError, match=f"at {hook_name} is not supported"):
            tlt.Features(lossless(hook_name=hook_name))
    with pytest.raises(tlt.TrajectoryError, match="mlp.hook_out is not supported"):  # a norm follows it there
        final_margin(load("gemma2"), lossless(hook_name="blocks.1.mlp.hook_out"))
    across = transcoder()
    across.cfg.metadata.hook_name_out = "blocks.2.hook_mlp_out"
    with pytest.raises(tlt.TrajectoryError, match="to blocks.2.hook_mlp_out is not supported"):
        tlt.Features(across)
    with pytest.raises(tlt.TrajectoryError, match="TemporalSAE reads earlier tokens"):
        tlt.Features(sae_lens.TemporalSAE(sae_lens.TemporalSAEConfig(32, 64, bottleneck_factor=1)), "residual", 1)
    by_batch = sae_lens.BatchTopKTrainingSAE(sae_lens.BatchTopKTrainingSAEConfig(32, 64, k=4))
    with pytest.raises(tlt.TrajectoryError, match="depend on its batch"):
        USES["keep"](model, tlt.Features(by_batch, "residual", 1))
    with pytest.raises(tlt.TrajectoryError, match="n=10000000 is more than the 320 tokens"):
        tlt.describe_units(model, [SOURCE], "mlp", {1: [5]}, n=10**7)


def test_a_gradient_through_a_source_is_right_or_refused(model, folder):
    oracle = oracle_of(folder("llama"))
    sae = lossless().requires_grad_()
    hooks = tlt.Substitute(tlt.Features(sae), range(20), source=SOURCE).hooks(model, PROMPT)
    ids = oracle.ids(PROMPT.text)
    logit = model.run_with_hooks(ids, fwd_hooks=hooks)[0, -1, 40]
    with pytest.raises(tlt.TrajectoryError, match="source's features were recorded once"):
        torch.autograd.grad(logit, sae.W_enc, retain_graph=True)
    source = through(oracle, oracle.blocks[1], SOURCE)[1][-1]

    def substitute(module, args, output):
        stream = first(output).clone()
        stream[0, -1] += without_first(sae, first(output)[0, -1]) - without_first(sae, source)
        return stream

    with oracle.blocks[1].register_forward_hook(substitute):
        right = oracle.model(ids).logits[0, -1, 40]
    close(*(torch.autograd.grad(own, sae.W_dec)[0] for own in (logit, right)))


def test_different_dictionaries_print_differently(model):
    def named(dictionary):
        return repr(tlt.Features(dictionary, "residual", 1))

    def wrapping(sae):
        return SimpleNamespace(encode=lambda x: sae.encode(x), decode=lambda f: sae.decode(f))

    changed = lossless()
    changed.W_dec[3, 5] += 1
    encoders = (lambda x: x.relu(), lambda x: x.tanh(), torch.relu, torch.tanh)
    dictionaries = [SimpleNamespace(encode=encode, decode=lambda f: f) for encode in encoders]
    dictionaries += [lossless(), changed, wrapping(lossless()), wrapping(changed)]
    for k in (2, 3):
        torch.manual_seed(0)
        dictionaries.append(sae_lens.TopKSAE(sae_lens.TopKSAEConfig(32, 40, k=k, normalize_activations="layer_norm")))
    names = list(map(named, dictionaries))
    assert len(set(names)) == len(names)
    dictionaries[-1].encode(torch.ones(2, 32))  # which leaves its scale behind
    assert [named(dictionaries[-1]), named(lossless())] == [names[-1], names[4]]

"""The model that runs is the one that was asked for: its adapter, tokenizer, dtype, first token and weights."""

import shutil

import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers as tf
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.experiments.running import worker_recipe
from tl_trajectory.models.loading import sizes
from tl_trajectory.models.loading.load_model import has_hooked_transformer
from tl_trajectory.work.settings import Settings

PROMPT = tlt.Prompt("What is the", ["A", "B"], "A")
needs_bridge = pytest.mark.skipif(has_hooked_transformer(), reason="HookedTransformer has no such argument")


def margin(model):
    return float(tlt.trace(model, PROMPT, option_tokens={"A": 40, "B": 41}).margin[0, -1])


def plain_margin(plain, folder):
    logits = plain(torch.tensor([tf.AutoTokenizer.from_pretrained(folder).encode(PROMPT.text)])).logits[0, -1].detach()
    return float(logits[40] - logits[41])


def adapted(path, size, modules=("q_proj", "v_proj", "down_proj"), dtype=torch.float32):
    torch.manual_seed(0)
    base = tf.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=list(modules))).eval()
    for name, weights in model.named_parameters():
        if "lora_" in name:
            weights.data.normal_(0, size)
    return model


def test_a_small_adapter_keeps_its_effect_or_is_refused(folder, tmp_path):
    path = folder("qwen2")
    theirs = adapted(path, 0.007, dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path)
    found = margin(tlt.load_model(path, hf_model=theirs))
    for load in (
        lambda: tlt.load_model(tmp_path, dtype="bfloat16"),
        lambda: tlt.load_model(path, hf_model=theirs, dtype="bfloat16"),
    ):
        with pytest.raises(tlt.TrajectoryError, match='too little for bfloat16.*dtype="float32"'):
            load()
    wanted = plain_margin(theirs.float(), path)
    with theirs.disable_adapter():
        unadapted = plain_margin(theirs, path)
    assert found - unadapted == pytest.approx(wanted - unadapted, rel=0.01)


def test_a_large_adapter_loads_in_16_bits(folder, tmp_path):
    theirs = adapted(folder("qwen2"), 0.15)
    theirs.save_pretrained(tmp_path)
    model = tlt.load_model(tmp_path, dtype="bfloat16")
    assert tlt.trace(model, PROMPT).attrs["dtype"] == "bfloat16"
    with theirs.disable_adapter():
        unadapted = plain_margin(theirs, folder("qwen2"))
    assert margin(model) - unadapted == pytest.approx(plain_margin(theirs, folder("qwen2")) - unadapted, rel=0.1)


def test_an_adapter_on_quantised_weights_is_refused(folder, tmp_path):
    theirs = adapted(folder("qwen2"), 0.1)
    theirs.save_pretrained(tmp_path)
    with pytest.raises(tlt.TrajectoryError, match="quantised ones would round away"):
        tlt.load_model(tmp_path, quantization_config=object())
    theirs.get_base_model().is_quantized = True  # as transformers marks a quantised checkpoint
    with pytest.raises(tlt.TrajectoryError, match="quantised ones would round away"):
        tlt.load_model(folder("qwen2"), hf_model=theirs)


@needs_bridge
@pytest.mark.parametrize("module", ["wte", "lm_head"])
def test_an_adapter_on_one_of_two_tied_embeddings(folder, module, tmp_path):
    theirs = adapted(folder("gpt2"), 0.2, [module])
    theirs.save_pretrained(tmp_path)
    for model in (tlt.load_model(tmp_path), tlt.load_model(folder("gpt2"), hf_model=theirs)):
        close(margin(model), plain_margin(theirs, folder("gpt2")))


def test_modules_that_were_trained_whole_are_kept(folder, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    theirs = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folder("qwen2")), config).eval()
    theirs.get_output_embeddings().modules_to_save["default"].weight.data.mul_(-2)
    theirs.save_pretrained(tmp_path)
    close(margin(tlt.load_model(tmp_path)), plain_margin(theirs, folder("qwen2")))


def test_an_adapter_is_never_left_out(folder, tmp_path):
    adapted(folder("qwen2"), 0.1).save_pretrained(tmp_path)
    with pytest.raises(tlt.TrajectoryError, match="is an adapter, but hf_model= has none"):
        tlt.load_model(tmp_path, hf_model=tf.AutoModelForCausalLM.from_pretrained(folder("qwen2")))
    file = tmp_path / "adapter_model.safetensors"
    safetensors.torch.save_file({f"other.{name}": v for name, v in safetensors.torch.load_file(file).items()}, file)
    with pytest.raises(tlt.TrajectoryError, match="lacks weights that its configuration names"):
        tlt.load_model(tmp_path)


def changed(tokenizer):
    tokenizer.add_tokens(["What is"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    return tokenizer


def uses(model, tokenizer):
    wanted = tokenizer.encode(PROMPT.text)
    assert tlt.tokenize(model, PROMPT).ids.tolist() == model.to_tokens(PROMPT.text).tolist() == [wanted]
    in_template = tokenizer.encode("<turn>" + PROMPT.text, add_special_tokens=False)
    assert tlt.tokenize(model, PROMPT.text, chat=True).ids.tolist() == [in_template]
    name, arguments, _ = worker_recipe(model, Settings())
    assert tlt.tokenize(tlt.load_model(name, **arguments), PROMPT.text, chat=True).ids.tolist() == [in_template]


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_given_tokenizer_is_used_and_left_as_it_is(folder, family):
    tokenizer = changed(tf.AutoTokenizer.from_pretrained(folder(family)))
    tokenizer.pad_token = None
    uses(tlt.load_model(folder(family), tokenizer=tokenizer), tokenizer)
    assert tokenizer.pad_token is None


def test_the_tokenizer_of_an_adapter_is_used(folder, tmp_path):
    adapted(folder("qwen2"), 0.1).save_pretrained(tmp_path)
    changed(tiny.tokenizer("$A")).save_pretrained(tmp_path)
    uses(tlt.load_model(tmp_path), tf.AutoTokenizer.from_pretrained(tmp_path))


def with_added_tokens(path, module, tmp_path):
    base = tf.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = tf.AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens([*(f"<{index}>" for index in range(base.config.vocab_size)), "What is"])
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = peft.get_peft_model(base, peft.LoraConfig(target_modules=[module], init_lora_weights=False)).eval()
    theirs.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return theirs, tokenizer


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_get_no_random_rows(folder, tmp_path):
    with_added_tokens(folder("qwen2"), "embed_tokens", tmp_path)  # peft then leaves the unembedding out
    with pytest.raises(tlt.TrajectoryError, match="without their rows in one of the two embeddings"):
        tlt.load_model(tmp_path)


@needs_bridge
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "module"), [("qwen2", "q_proj"), ("gpt2", "wte")])
def test_an_adapter_that_was_trained_with_added_tokens(folder, tmp_path, family, module):
    theirs, tokenizer = with_added_tokens(folder(family), module, tmp_path)
    for model in (tlt.load_model(tmp_path), tlt.load_model(folder(family), hf_model=theirs, tokenizer=tokenizer)):
        close(margin(model), plain_margin(theirs, tmp_path))
    with pytest.raises(tlt.TrajectoryError, match="the token 'What is', for which .* has no embedding"):
        margin(tlt.load_model(folder(family), tokenizer=tokenizer))
    with pytest.raises(tlt.TrajectoryError, match="tokenizer= takes a tokenizer"):
        tlt.load_model(folder(family), tokenizer=tmp_path)


def test_changes_to_the_tokenizer_of_a_loaded_model_are_followed(folder):
    model = tlt.load_model(folder("gpt2"))
    changed(model.tokenizer)
    uses(model, changed(tf.AutoTokenizer.from_pretrained(folder("gpt2"))))


@pytest.mark.parametrize(
    "family", ["gpt2", "qwen2", *(pytest.param(name, marks=needs_bridge) for name in ("t5", "bert"))]
)
def test_to_tokens_gives_the_ids_that_are_traced(load, folder, family):
    wanted = [tf.AutoTokenizer.from_pretrained(folder(family)).encode(PROMPT.text)]
    assert load(family).to_tokens(PROMPT.text).tolist() == tlt.tokenize(load(family), PROMPT).ids.tolist() == wanted


@needs_bridge
def test_hooks_on_a_model_that_adds_its_own_bos_need_the_argument(folder):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(folder("gpt2"))
    hooks = [("blocks.0.hook_resid_post", lambda stream, hook: stream * (torch.arange(stream.shape[1]) != 1)[:, None])]
    logits = model.run_with_hooks(PROMPT.text, fwd_hooks=hooks)[0, -1].detach()
    assert tlt.trace(model, PROMPT).n_tokens == 3
    with model.hooks(fwd_hooks=hooks):
        for call in (tlt.trace, tlt.trace_tokens, tlt.trace_steps):
            with pytest.raises(tlt.TrajectoryError, match="Pass bos=True for the tokens of to_tokens"):
                call(model, PROMPT)
        close(tlt.trace(model, PROMPT, bos=True, option_tokens={"A": 40, "B": 41}).score[0, -1], logits[40:42])
        assert tlt.trace_tokens(model, [5, 6, 7]).sizes["prompt"] == 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_loaded_model_keeps_its_dtype(folder, dtype):
    theirs = tf.AutoModelForCausalLM.from_pretrained(folder("qwen2"), dtype=dtype)
    model = tlt.load_model(folder("qwen2"), hf_model=theirs)
    assert tlt.trace(model, PROMPT).attrs["dtype"] == dtype
    if not has_hooked_transformer():
        assert torch.equal(model.original_model.model.rotary_emb.inv_freq, theirs.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    "scheme", [dict(quant_method="bitsandbytes", load_in_4bit=True), dict(quant_method="gptq", bits=4)]
)
def test_a_quantised_checkpoint_has_its_real_size(tmp_path, monkeypatch, scheme):
    tf.LlamaConfig(quantization_config=scheme).save_pretrained(tmp_path)  # 6.5e9 weights in 4 bits, 0.26e9 in 32
    monkeypatch.setattr(sizes, "memory_of", lambda device: 5e9)
    sizes.require_room(str(tmp_path), torch.float32, "cpu", None, None)
    monkeypatch.setattr(sizes, "memory_of", lambda device: 3e9)
    with pytest.raises(tlt.TrajectoryError, match="weights take 4 GB"):
        tlt.load_model(tmp_path, device="cpu")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="a GPU may have the kernels")
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_checkpoint_that_will_be_unpacked_has_its_unpacked_size(tmp_path, monkeypatch, method):
    tf.LlamaConfig(quantization_config={"quant_method": method}).save_pretrained(tmp_path)  # 6.7e9 weights
    monkeypatch.setattr(sizes, "memory_of", lambda device: 10e9)
    with pytest.raises(tlt.TrajectoryError, match="weights take 13 GB in bfloat16"):
        tlt.load_model(tmp_path, device="cpu", dtype="bfloat16")


@pytest.mark.parametrize(
    ("n_gpus", "options", "advice"),
    [
        (1, dict(device="cuda"), 'device="cpu"'),
        (1, dict(device_map="auto"), 'device="cpu"'),
        (2, dict(device="cuda"), 'device_map="auto"'),
    ],
)
def test_a_device_map_is_advised_only_where_the_gpus_hold_the_model(tmp_path, monkeypatch, n_gpus, options, advice):
    tf.LlamaConfig().save_pretrained(tmp_path)  # 13 GB in 16 bits
    monkeypatch.setattr(torch.cuda, "device_count", lambda: n_gpus)
    monkeypatch.setattr(sizes, "memory_of", lambda device: 64e9 if device == "cpu" else 8e9)
    with pytest.raises(tlt.TrajectoryError, match=advice) as refusal:
        tlt.load_model(tmp_path, **options)
    assert (
        ("device_map=" in str(refusal.value)) == ("device_map=" in sizes.memory_advice(torch.float32)) == (n_gpus > 1)
    )


def test_a_real_failure_to_allocate_is_recognised():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert sizes.is_out_of_memory(failure.value) and not sizes.is_out_of_memory(RuntimeError("shapes differ"))


@needs_bridge
def test_the_fingerprint_reads_offloaded_weights(load, folder, tmp_path):
    def offloaded(path):
        places = dict.fromkeys(["transformer.wpe", "transformer.drop", "transformer.ln_f", "transformer.h.0"], "cpu")
        places |= dict.fromkeys(["transformer.wte", "lm_head", *(f"transformer.h.{i}" for i in (1, 2, 3))], "disk")
        return tlt.load_model(path, device_map=places, offload_folder=str(tmp_path / "offloaded"))

    def marks(model):
        attrs = tlt.trace(model, PROMPT, out=tmp_path / "run", overwrite=True).attrs
        return attrs["weights"], attrs["weights_checksum"]

    other = shutil.copytree(folder("gpt2"), tmp_path / "other")
    weights = safetensors.torch.load_file(other / "model.safetensors")
    weights["transformer.h.2.mlp.c_proj.weight"] *= -3
    safetensors.torch.save_file(weights, other / "model.safetensors", {"format": "pt"})
    assert marks(offloaded(folder("gpt2"))) == marks(load("gpt2"))
    assert set(marks(offloaded(other))).isdisjoint(marks(load("gpt2")))
    options = dict(prompts=PROMPT, max_new_tokens=12, out=tmp_path / "steps", overwrite=True)
    earlier = tlt.trace_steps(offloaded(folder("gpt2")), seed=0, **options).text.values.tolist()
    wanted = tlt.trace_steps(tlt.load_model(other), PROMPT, max_new_tokens=12, seed=0).text.values.tolist()
    assert tlt.trace_steps(offloaded(other), seed=0, **options).text.values.tolist() == wanted != earlier

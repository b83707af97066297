"""Loading installs nothing, invents no weights, drops no adapter and changes no model of the user's."""

import json
import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import huggingface_hub
import peft
import pytest
import tiny
import torch
import transformers as tf
from oracle import close

import tl_trajectory as tlt

PROMPT = tlt.Prompt("What is the", ["yes", "no"], "yes")
ADAPTED = {"gpt2": ["c_attn"], "pythia": ["query_key_value"], "phi3": ["qkv_proj"], "llama": ["o_proj", "q_proj"]}


def agrees_with(model, plain):
    run = tlt.trace(model, PROMPT)
    logits = plain(tlt.tokenize(model, PROMPT).ids).logits[0, -1].detach()
    close(run.score[0, -1], [logits[group].max() for group in json.loads(run.attrs["option_tokens"]).values()])


def test_a_multimodal_checkpoint_installs_nothing(tmp_path, monkeypatch):
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    config = tf.Gemma3Config(text_config=tiny.GROUPED | {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4)
    plain = tf.Gemma3ForConditionalGeneration(config).eval()
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    commands = []
    monkeypatch.setattr(subprocess, "check_call", commands.append)
    model = tlt.load_model(tmp_path)
    assert commands == []
    agrees_with(model, plain)


def test_a_checkpoint_without_a_head_is_refused():
    with pytest.raises(tlt.TrajectoryError, match="lacks the weights cls.predictions.*would be random"):
        tlt.load_model("sentence-transformers/all-MiniLM-L6-v2")


def test_a_folder_is_not_taken_for_a_hub_model_of_its_name(folder, monkeypatch):
    monkeypatch.chdir(Path(folder("gpt2")).parent)
    assert tlt.load_model("gpt2").cfg.n_layers == 4


def adapted(folder, family):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=ADAPTED[family], init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    return peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(folder(family)), config).eval()


@pytest.mark.parametrize("family", ADAPTED)
def test_adapters_are_merged_into_a_copy(folder, load, family, tmp_path):
    theirs = adapted(folder, family)
    theirs.save_pretrained(tmp_path)
    before = {name: weight.clone() for name, weight in theirs.state_dict().items()}, repr(theirs)
    for model in (tlt.load_model(tmp_path), tlt.load_model(folder(family), hf_model=theirs)):
        agrees_with(model, theirs)
        assert abs(tlt.trace(model, PROMPT).margin - tlt.trace(load(family), PROMPT).margin).max() > 0.01
        assert tlt.check(model).supported["heads"]
    assert repr(theirs) == before[1]
    assert all(torch.equal(weight, before[0][name]) for name, weight in theirs.state_dict().items())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_bridge_around_adapters_is_refused(folder, family):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(folder(family), hf_model=adapted(folder, family).get_base_model())
    with pytest.raises(tlt.TrajectoryError, match="model with adapters"):
        tlt.trace(bridge, PROMPT)


def test_a_loaded_model_is_neither_cast_nor_wrapped(folder):
    theirs = tf.AutoModelForCausalLM.from_pretrained(folder("llama"), dtype=torch.bfloat16)
    before = repr(theirs), theirs.config._attn_implementation
    assert (
        tlt.trace(tlt.load_model(folder("llama"), hf_model=theirs, dtype="float32"), PROMPT).attrs["dtype"] == "float32"
    )
    assert (repr(theirs), theirs.config._attn_implementation) == before
    assert {weight.dtype for weight in theirs.parameters()} == {torch.bfloat16}


def intercept(monkeypatch, action):
    usual = tf.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls, *args, **kwargs):
        action(kwargs)
        return usual(cls, *args, **kwargs)

    monkeypatch.setattr(tf.PreTrainedModel, "from_pretrained", classmethod(from_pretrained))


def test_the_token_and_the_quantization_reach_hugging_face(folder, monkeypatch):
    path, seen, config = folder("llama"), [], object()
    intercept(monkeypatch, lambda kwargs: seen.append((kwargs["token"], kwargs.pop("quantization_config"))))
    run = tlt.trace(path, PROMPT, load={"token": "not-a-real-token", "quantization_config": config})
    assert seen == [("not-a-real-token", config)]
    assert "not-a-real-token" not in repr(run.attrs) + repr(os.environ)


def test_the_cause_of_a_failure_is_named(folder, monkeypatch):
    path = folder("llama")
    gated = OSError("You are trying to access a repo.")
    gated.__cause__ = huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)
    for error, message in ((gated, "is gated.*token="), (torch.OutOfMemoryError(), 'out of memory.*"bfloat16"')):

        def fail(kwargs, error=error):
            raise error

        intercept(monkeypatch, fail)
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.load_model(path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(tlt.TrajectoryError, match="hub is offline"):
        tlt.load_model("example/not-in-the-cache")


def test_versions_that_trace_nothing_are_refused(model, folder, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "4.3.1")
    for use in (lambda: tlt.load_model(folder("llama")), lambda: tlt.trace(model, PROMPT)):
        with pytest.raises(tlt.TrajectoryError, match="4.0 to 4.4"):
            use()


def test_mps_is_not_chosen_unasked(folder, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    assert tlt.load_model(folder("llama")).cfg.device == "cpu"


def test_a_tekken_tokenizer(tmp_path, questions):
    mistral_common = pytest.importorskip("mistral_common")
    plain = tf.MistralForCausalLM(tf.MistralConfig(**tiny.GROUPED | {"vocab_size": 131072})).eval()
    plain.save_pretrained(tmp_path)
    shutil.copy(Path(mistral_common.__file__).parent / "data" / "tekken_240911.json", tmp_path / "tekken.json")
    model = tlt.load_model(tmp_path)
    assert tlt.tokenize(model, PROMPT).ids.tolist() == [tf.AutoTokenizer.from_pretrained(tmp_path).encode(PROMPT.text)]
    agrees_with(model, plain)
    with pytest.raises(tlt.TrajectoryError, match="Tekken"):
        tlt.trace(model, questions, chat=True)
    with pytest.raises(tlt.TrajectoryError, match="gives no offsets"):
        tlt.span_effects(model, questions)


def test_a_model_that_cannot_fit_gets_advice_before_any_weight_is_read(tmp_path, monkeypatch):
    import transformers

    transformers.LlamaConfig().save_pretrained(tmp_path)  # of 6.7 billion weights
    monkeypatch.setattr("tl_trajectory.models.loading.sizes.memory_of", lambda device: 24e9)
    with pytest.raises(
        tlt.TrajectoryError, match='take 27 GB in float32, and cpu has 24 GB. Pass dtype="bfloat16".*13 GB'
    ):
        tlt.load_model(tmp_path, device="cpu")
    with pytest.raises(tlt.TrajectoryError, match="no file named"):  # the advice gets past the check
        tlt.load_model(tmp_path, device="cpu", dtype="bfloat16")
    monkeypatch.setattr("tl_trajectory.models.loading.sizes.memory_of", lambda device: 8e9)
    with pytest.raises(tlt.TrajectoryError, match="8 GB. Use a quantised or smaller model"):
        tlt.load_model(tmp_path, device="cpu", dtype="bfloat16")


def test_a_name_is_no_loaded_model(folder):
    with pytest.raises(tlt.TrajectoryError, match="hf_model= takes a loaded Hugging Face model, not a str"):
        tlt.load_model(folder("llama"), hf_model="my-fine-tune")

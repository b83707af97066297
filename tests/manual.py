"""The manual's examples, and a way to run them on tiny models."""

import doctest
import inspect
import re
from pathlib import Path

import torch
import transformers

import tl_trajectory as tlt

ROOT = Path(tlt.__file__).parents[1]
BLOCK = r"```python\n(.*?)```"


def pages():
    """The blocks of each page but the recipes."""
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    found = {path.name: re.findall(BLOCK, path.read_text("utf-8"), re.DOTALL) for path in paths}
    return {name: blocks for name, blocks in found.items() if blocks and name != "recipes.md"}


def recipes():
    return dict(re.findall(rf"## ([^\n]*)\n[^#]*?{BLOCK}", (ROOT / "docs/recipes.md").read_text("utf-8"), re.DOTALL))


def public():
    names = {name: getattr(tlt, name) for name in tlt.__all__ if name != "plot"}
    names |= {f"plot.{name}": getattr(tlt.plot, name) for name in tlt.plot.__all__}
    names |= {f"Prompt.{name}": getattr(tlt.Prompt, name) for name in vars(tlt.Prompt) if name[0] != "_"}
    return names | {"SkipBlocks.hooks": tlt.SkipBlocks.hooks}


def examples():
    """All that a user may copy, by name. The page for contributors promises nothing."""
    found = {name: blocks for name, blocks in pages().items() if name != "architecture.md"}
    found |= {f"recipe: {name}": [block] for name, block in recipes().items()}
    for name, item in public().items():
        if sources := [example.source for example in doctest.DocTestParser().get_examples(inspect.getdoc(item) or "")]:
            found[name] = ["".join(sources)]
    return found


def build_stand_in(path):
    """Random weights with GPT-2's tokenizer, and with the layers and heads that the recipes name."""
    torch.manual_seed(0)
    settings = transformers.GPT2Config(n_embd=24, n_layer=12, n_head=12, n_inner=16, initializer_range=0.3)
    transformers.GPT2LMHeadModel(settings).save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(path)
    return tlt.load_model(path)


def run_page(name, blocks, names, stand_in, monkeypatch):
    """From top to bottom, with a tiny model in place of any that it names."""
    needs_whole_names = any("name_pairs" in block for block in blocks)  # so that a pair's lengths agree
    model = stand_in if needs_whole_names else names["model"]
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: model)
    for block in blocks:
        exec(compile(block, name, "exec"), names)


def run_recipe(name, code, stand_in, monkeypatch):
    sample_prompts = tlt.sample_prompts
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: stand_in)
    monkeypatch.setattr(tlt, "sample_prompts", lambda *args, **kwargs: sample_prompts(*args, **kwargs)[:10])
    if "from_pretrained" in code:
        import sae_lens

        site = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.8.hook_resid_pre")
        dictionary = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=24, d_sae=30, metadata=site))
        monkeypatch.setattr(sae_lens.SAE, "from_pretrained", lambda *args: dictionary)
    if "jacobian_lens.pt" in code:
        from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

        fitted = {"model_name": stand_in.cfg.model_name}
        JacobianLens(dict.fromkeys(range(11), torch.eye(24)), n_prompts=1, d_model=24, metadata=fitted).save(
            "jacobian_lens.pt"
        )
    exec(compile(code.replace("15, 20", "5, 7").replace("layer=15", "layer=5"), name, "exec"), {"tlt": tlt})

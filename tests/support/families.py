"""Real families' templates on stand-in models, from the outside data."""

import json
import re
import runpy
import shutil
from functools import cache
from importlib.resources import files
from pathlib import Path

from filelock import FileLock

SHARED = Path(__file__).parents[3] / "shared"
_LISTED = SHARED / "data" / "templates" / "families.json"
_FOLDER = Path(__file__).parents[2] / "build" / "stand-ins"
FAMILIES = json.loads(_LISTED.read_text()) if _LISTED.exists() else {}
# Mistral's own tokenizer, as mistral_common ships it.
FAMILIES |= {"tekken": {"tokenizer_mode": "mistral", "tool_parser": "mistral"}} if FAMILIES else {}


@cache
def stand_in(name, vision=False):
    """A model's folder, and the flags that its recipe has besides the parsers."""
    family, folder = FAMILIES[name], _FOLDER / f"{name}{'-vision' if vision else ''}"
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            make = runpy.run_path(str(SHARED / "tools" / "stand_in.py"))["make"]
            make("devstral" if name == "tekken" else name, folder, vision=vision)
            {"tekken": _use_tekken, "gpt-oss": _use_harmony}.get(name, lambda _: None)(folder)
            (folder / "ready").touch()
    flags = ["--tokenizer-mode", family["tokenizer_mode"]] if "tokenizer_mode" in family else []
    if options := family.get("template_kwargs"):
        flags += ["--default-chat-template-kwargs", json.dumps(options)]
    return [str(folder), *flags]


def seeing(folder):
    """The vision stand-in with no recurrent layer, which on a CPU would rule out speculation."""
    shutil.copytree(stand_in("qwen3.5", vision=True)[0], folder)
    config = json.loads((folder / "config.json").read_text())
    text = {
        key: one for key, one in config["text_config"].items() if not key.startswith(("lin", "lay", "mamba"))
    }
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "mrope_interleaved": True,
        "mrope_section": [12, 10, 10],
    }
    _change(
        folder / "config.json",
        architectures=["Qwen3VLForConditionalGeneration"],
        model_type="qwen3_vl",
        text_config=text
        | {"model_type": "qwen3_vl_text", "num_hidden_layers": 1, "head_dim": 64, "rope_parameters": rope},
        vision_config=config["vision_config"] | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0]},
    )
    return str(folder)


@cache
def hybrid():
    """The vision stand-in with weights, large enough that a wrong state changes the answer."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    folder = _FOLDER / "hybrid"
    shaped = stand_in("qwen3.5", vision=True)[0]
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            shutil.copytree(shaped, draft := folder.with_suffix(".new"), dirs_exist_ok=True)
            torch.manual_seed(0)
            model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(shaped))
            for name, weight in model.requires_grad_(False).named_parameters():
                if name.endswith("A_log"):  # so that a state remembers hundreds of tokens
                    weight.fill_(-6)
                elif weight.dim() > 1 and "visual" not in name:
                    weight.normal_(0, 0.15)
            model.bfloat16().save_pretrained(draft)
            for own in ("config.json", "generation_config.json"):
                shutil.copy(Path(shaped, own), draft)
            draft.rename(folder)
    return str(folder)


def _change(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def _use_tekken(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    _change(folder / "config.json", vocab_size=131072, eos_token_id=2)


def _use_harmony(folder):
    """A tokenizer with Harmony's own vocabulary, as gpt-oss has. It needs no merges to decode."""
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    encoding, spelling = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS), bytes_to_unicode()
    plain = (bytes(encoding._inner.decode_bytes([token])) for token in range(199_998))
    tokenizer = Tokenizer(
        models.BPE({"".join(map(spelling.get, text)): at for at, text in enumerate(plain)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([encoding.decode([token]) for token in range(199_998, 200_019)])
    tokenizer.save(str(folder / "tokenizer.json"))
    _change(folder / "generation_config.json", eos_token_id=[200002, 199999, 200012])
    _change(folder / "config.json", eos_token_id=200002)


def in_the_docs(name, checked):
    """A pattern for its place in the table of docs/models.md, which has only families that pass."""
    found = {one.feature: one for one in checked.findings}
    assert {found[feature].verdict for feature in ("prompts", "notes", "masks", "calls")} == {"yes"}
    marks = {"yes": "", "no": r"\*"}[found["reasoning"].verdict]
    marks += {"yes": "", "no": "†"}[found["own tokens"].verdict]
    return rf"\| `{found['calls'].detail}` \|.* {re.escape(name + marks)}(,| \|)"

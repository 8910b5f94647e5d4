"""Models that no row or rule was written for, and what a check turns off."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from support.agent import TEMPLATES, tool, user
from support.scripted import ScriptedEngine

from warmline.kernels.vocabulary import Vocabulary
from warmline.server import cli
from warmline.server.backends.output import Outputs
from warmline.server.config import PlannerSettings
from warmline.server.masking.policy import NO_CALLS, Mask
from warmline.server.planner.planner import Limits
from warmline.server.turn import Message, RequestError, Turn

CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"
PYTHONIC = "[{{ call.function.name }}({% for k, v in call.function.arguments.items() %}{{ k }}={{ v | tojson | replace('true', 'True') }}{{ '' if loop.last else ', ' }}{% endfor %})]"  # noqa: E501


@pytest.fixture
def with_template(random_model, tmp_path):
    def with_template(old="", new=""):
        folder = Path(shutil.copytree(random_model, tmp_path / "model"))
        (folder / "chat_template.jinja").write_text(
            (TEMPLATES / "pictures.jinja").read_text().replace(old, new)
        )
        return str(folder)

    return with_template


def verdicts(model):
    return {one.feature: one.verdict for one in model.checked.findings}


def test_a_format_that_only_vllm_knows_gets_its_parser(load, with_template):
    model = load(with_template(CALL, PYTHONIC))
    assert "pythonic" in model.args.tool_call_parser and model.args.enable_auto_tool_choice
    assert (verdicts(model)["calls"], verdicts(model)["masks"]) == ("yes", "no")


def test_calls_that_nothing_can_read_are_an_error_that_names_the_flag(load, with_template):
    model, engine = load(with_template(CALL, "Please run {{ call.function.name }}.")), ScriptedEngine(100)
    assert model.args.tool_call_parser is None and verdicts(model)["calls"] == "no"
    engine.parses_calls, tools = False, (tool("a"),)
    with pytest.raises(RequestError, match="--tool-call-parser"):
        asyncio.run(
            Outputs(engine, None, None).of(
                Turn((user("Hi"),), tools), Mask("auto", tools, 1, False), "", True
            )
        )


def test_a_parser_whose_name_we_lack_leaves_the_masks_on(load, with_template):
    assert verdicts(load(with_template(), "--tool-call-parser", "step3p5"))["masks"] == "yes"


def test_notes_that_a_template_would_lose_are_turned_off(load, with_template, capsys):
    """This one keeps a later system message at first, and drops it once the history is long."""
    loop = "{%- for message in messages -%}"
    folder = with_template(
        loop, '{%- for message in messages if message.role != "system" or messages | length < 8 -%}'
    )
    with pytest.raises(SystemExit) as ended:
        cli.main(["check", folder, "--json"])
    found = {one["feature"]: one["verdict"] for one in json.loads(capsys.readouterr().out)["checks"]}
    assert ended.value.code == 1 and (found["prompts"], found["notes"]) == ("yes", "wrong")
    planner = load(folder).checked.planner(Limits(1000, 1), PlannerSettings())
    assert planner.plan(Turn((user("Hi"),)), NO_CALLS).request.turn.prefix == "exact"


def test_check_prints_a_table_and_names_a_missing_model(random_model, tmp_path, capsys):
    cli.main(["check", random_model])
    assert "hermes" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="warmline: "):
        cli.main(["check", str(tmp_path)])


SLOW = '''
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizer


class Slow(PreTrainedTokenizer):
    """Like Kimi's, it is written in Python, around a byte-level vocabulary."""

    vocab_files_names = {"vocab_file": "inner.json"}

    def __init__(self, vocab_file, **options):
        self.inner = Tokenizer.from_file(vocab_file)
        options["added_tokens_decoder"] = self.inner.get_added_tokens_decoder()
        super().__init__(**options)

    vocab_size = property(lambda self: self.inner.get_vocab_size())

    def get_vocab(self):
        return self.inner.get_vocab()

    def _tokenize(self, text):
        return self.inner.encode(text).tokens

    def _convert_token_to_id(self, token):
        return self.inner.token_to_id(token)

    def _convert_id_to_token(self, index):
        return self.inner.id_to_token(index)

    def convert_tokens_to_string(self, tokens):
        return self.inner.decoder.decode(tokens)
'''


def test_a_slow_tokenizer_is_planned_and_masked(load, with_template, tokenizer):
    folder = Path(with_template())
    (folder / "tokenizer.json").rename(folder / "inner.json")
    (folder / "slow.py").write_text(SLOW)
    config = {"tokenizer_class": "Slow", "auto_map": {"AutoTokenizer": ["slow.Slow", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": tokenizer.eos_token}))
    model = load(str(folder), "--trust-remote-code")
    slow = model.checked.renderer.inner.tokenizer
    assert not hasattr(slow, "backend_tokenizer") and "wrong" not in verdicts(model).values()
    assert verdicts(model)["masks"] == verdicts(model)["notes"] == "yes"
    assert Vocabulary.bytes_of(slow, 9000)[256:] == Vocabulary.bytes_of(tokenizer, 9000)[256:]


def test_a_hybrid_model_keeps_its_own_type_on_a_cpu_that_emulates_it(random_model, monkeypatch):
    from support.families import FAMILIES, stand_in

    from warmline.server.engine import launch

    if not FAMILIES:
        pytest.skip("the outside data is not in ../shared")
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    monkeypatch.setattr("os.environ", {**launch.os.environ})
    hybrid = stand_in("qwen3.5", vision=True)
    assert [launch._arguments(flags).dtype for flags in ([random_model], hybrid)] == ["float32", "auto"]


def test_a_prefill_is_no_thought():
    engine = ScriptedEngine(100)
    engine.think_tags, engine.parses_calls = ("<think>", "</think>"), False
    turn = Turn((user("Is <think> a tag?"), Message("assistant", ("It is",))), prefill=True)
    output = asyncio.run(
        Outputs(engine, None, None).of(turn, NO_CALLS, "<think>\n\n</think>\n\nIt is", False)
    )
    assert output.thoughts().feed(" one.") == ("", " one.") and output.in_thought is False


def test_verdicts_are_kept_under_the_weights_that_they_were_measured_on(load, random_model, tmp_path):
    from warmline.server.engine.fingerprint import verdicts_path

    folder = shutil.copytree(random_model, tmp_path / "model")
    model, paths = load(str(folder)), []
    for weights in (None, b"a" * 5000, b"a" * 5000, b"a" * 4000 + b"b" * 1000):
        if weights:
            (folder / "model.safetensors").write_bytes(weights)
        paths.append(verdicts_path(tmp_path, model.checked, model.args, PlannerSettings()))
    assert paths[0] is None and paths[1] == paths[2] != paths[3]

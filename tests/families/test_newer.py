"""Families whose templates can't be had. Each stand-in writes what vLLM's parser for the family reads."""

import json
import re

import pytest
from support.agent import TEMPLATES
from support.models import GRANITE
from transformers import AutoTokenizer

from warmline.server.masking.derivation import SAMPLE, TOOLS
from warmline.server.masking.reader import CallReader
from warmline.server.masking.thoughts import Thinking, ThoughtReader
from warmline.server.rendering.probe import Prober
from warmline.server.turn import Message

NOTHING = dict.fromkeys(["ANSWER", "ANSWERED", "CALLS", "BETWEEN", "LAST"], "")
QWEN = {
    "THINK": "<think>\n",
    "THOUGHT": "\n</think>\n\n",
    "BETWEEN": "\n",
    "CALLED": "</function>\n</tool_call>",
}
QWEN |= {"CALL": "<tool_call>\n<function={name}>\n", "MEMBER": "<parameter={key}>\n{value}\n</parameter>\n"}
HY = {"THINK": "<think>", "THOUGHT": "</think>", "CALLS": "<tool_calls>", "LAST": "</tool_calls>"}
HY |= {"CALL": "<tool_call>{name}", "CALLED": "</tool_call>"}
HY |= {"MEMBER": "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"}
K3 = {"THINK": "(think)", "THOUGHT": "[think)", "ANSWER": "(response)", "ANSWERED": "[response)"}
K3 |= {
    "CALLS": "(tools)",
    "LAST": "[tools)",
    "CALL": '(call tool="{name}" index="{number}")',
    "CALLED": "[call)",
}
K3 |= {"MEMBER": '(argument key="{key}" type="{kind}"){value}[argument)'}
XTML = str.maketrans({"(": "<|open|>", "[": "<|close|>", ")": "<|sep|>"})
TAGS = {
    "qwen4": QWEN,
    "step5": QWEN,
    "hy_v4": {name: text.replace(">", ":6124c78e>") for name, text in HY.items()},
    "kimi_k3": {name: text.translate(XTML) for name, text in K3.items()},
}
NATIVE = """
from transformers import PreTrainedTokenizerFast

class Native(PreTrainedTokenizerFast):
    def apply_chat_template(self, conversation, tools=None, add_generation_prompt=False, enable_thinking=None, **more):
        more = {"thinking": more["thinking"]} if "thinking" in more else {"enable_thinking": enable_thinking}
        text = super().apply_chat_template(conversation, tools, add_generation_prompt=add_generation_prompt, tokenize=False, **more)
        return self.encode(text, add_special_tokens=False)
"""  # noqa: E501
ASK, RESULTS = Message("user", ("Go.",)), [Message("tool", ("ok",), call_id=call.id) for call in SAMPLE]


@pytest.fixture(scope="module", params=TAGS)
def family(request, load, tmp_path_factory):
    from vllm.renderers.registry import _VLLM_RENDERERS
    from vllm.tool_parsers import ToolParserManager

    from warmline.benchmarks.front import save_tiny_model

    name, tags, folder = request.param, NOTHING | TAGS[request.param], tmp_path_factory.mktemp(request.param)
    if name not in ToolParserManager.list_registered():
        pytest.skip("this release of vLLM lacks the family")
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    controls = set(re.findall(r"<\|\w+\|>|</?(?:think|tool_call|arg_)[\w:]*>", "".join(tags.values())))
    tokenizer.add_tokens(sorted(controls), special_tokens=name in ("qwen4", "kimi_k3"))
    settings = "".join(f"{{%- set {key} = {json.dumps(text)} -%}}" for key, text in tags.items())
    tokenizer.chat_template = settings + (TEMPLATES / "tagged.jinja").read_text()
    save_tiny_model(folder, tokenizer)
    for file in folder.glob("tokenizer*.json") if name == "hy_v4" else ():  # its vocabulary has no bare tags
        file.write_text(re.sub(r'"(</?(?:think|tool_call))>"', r'"\1_unused>"', file.read_text()))
    if name in ("qwen4", "kimi_k3"):  # their checkpoints bring code that makes a chat's tokens
        (folder / "native.py").write_text(NATIVE)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        config |= {"tokenizer_class": "Native", "auto_map": {"AutoTokenizer": [None, "native.Native"]}}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    mode = ["--tokenizer-mode", name] if name in _VLLM_RENDERERS else []
    model = load(str(folder), "--trust-remote-code", *mode)
    model.name = name
    return model


def test_its_prompts_are_planned_and_its_calls_masked_unless_vllm_must_read_them(family):
    found = {one.feature: one.verdict for one in family.checked.findings}
    is_ours = "no" if family.name == "kimi_k3" else "yes"
    assert "wrong" not in found.values(), family.checked.findings
    assert [found[one] for one in ("prompts", "notes", "calls", "masks")] == ["yes", "yes", "yes", is_ours]
    assert found["reasoning"] == is_ours and family.args.reasoning_parser


@pytest.mark.parametrize("calls", [(), SAMPLE])
def test_a_reply_is_read_as_it_was_written(family, calls):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    renderer, profile, args = family.checked.renderer, family.checked.profile, family.args
    reply, render = Message("assistant", ("Said.",), "Thought.", calls), Prober(renderer, renderer.stops)
    whole = render(ASK, reply, *RESULTS[: len(calls)], tools=TOOLS)
    text = whole.removeprefix(render(ASK, tools=TOOLS)).partition("<|end_of_text|>")[0]
    expected = ["Thought.", "Said.", [(call.name, call.arguments) for call in calls]]

    if profile.format:
        thought, rest = ThoughtReader(Thinking(*profile.think_tags, begun=True)).feed(text)
        reader = CallReader(profile.format, TOOLS)
        said, (last, read) = reader.feed(rest), reader.finish()
        assert [thought, (said + last).strip(), [(one.name, one.arguments) for one in read]] == expected
    else:
        request = ChatCompletionRequest(
            messages=[], tools=[one.definition() for one in TOOLS], tool_choice="auto"
        )
        kind = ParserManager.get_parser(args.tool_call_parser, args.reasoning_parser, True)
        parser = kind(renderer.inner.tokenizer, request.tools)
        thought, said, read = parser.parse(text, request, True, renderer.codec.encode(text))
        assert [thought, said, [(one.name, json.loads(one.arguments)) for one in read or ()]] == expected

"""Every family's prompts, calls and thoughts. Stock vLLM's own front end is the judge of a prompt."""

import asyncio
import json
import re
from array import array
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from support.families import in_the_docs
from support.grammars import accepts, closed

from warmline.server.api.chat import Chat
from warmline.server.backends.offline import OfflinePlanner
from warmline.server.config import Config, PlannerSettings, ToolPolicy
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.policy import Mask, resolve
from warmline.server.masking.reader import CallReader
from warmline.server.masking.thoughts import Thinking, ThoughtReader
from warmline.server.planner.miss import shared_length
from warmline.server.planner.planner import Limits
from warmline.server.rendering.codec import BREAK
from warmline.server.rendering.effort import with_known_effort
from warmline.server.rendering.probe import Prober
from warmline.server.rendering.prompt import Prompter
from warmline.server.rendering.template import chat_message
from warmline.server.turn import Call, Message, RequestError, Tool

TEXT = {"type": "string"}
EDIT = closed(old=TEXT, line={"type": "integer"}, whole={"type": "boolean"}) | {"required": ["old"]}
SCHEMA = closed(
    path=TEXT,
    digits=TEXT,
    mode={"type": "string", "enum": ["a b", "c"]},
    ratio={"type": "number"},
    dry={"type": "boolean"},
    limit={"type": ["integer", "null"]},
    edits={"type": "array", "items": EDIT},
)
VALUES = [
    {},
    {"path": "src/é 字.py", "digits": "007", "ratio": -2.5, "dry": True},
    {"path": 'if a < b:\n  print("</think>", {c: [1]})', "mode": "a b", "dry": False, "limit": 3},
    {"digits": "true", "edits": [{"old": "x, y", "line": 1, "whole": True}, {"old": "12"}]},
]
SAID = re.compile(r"Said\d+\.")
CUE = 24  # tokens at a prompt's end, from its last message's closing on
LOOKS_FAR = ("gpt-oss",)  # families whose templates take no excerpt
_numbers = count(1000)


def tool(name):
    return Tool(name, f"The tool {name}.", SCHEMA)


def said():
    return f"Said{next(_numbers)}."


def stock_tokens(model, body):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.renderers.online_renderer import OnlineRenderer

    inner, args = model.checked.renderer.inner, model.args
    given = {"chat_template": None, "chat_template_content_format": "auto"}
    given["default_chat_template_kwargs"] = args.default_chat_template_kwargs
    if hasattr(inner, "set_chat_template_config"):  # 0.36 keeps these in the renderer
        from vllm.renderers.types import ChatTemplateConfig

        inner.set_chat_template_config(ChatTemplateConfig(**given))
        given = {}
    online = OnlineRenderer(inner.model_config, inner, request_logger=None, **given)
    _, (prompt,) = asyncio.run(online.render_chat(ChatCompletionRequest(**body, tool_choice="none")))
    return prompt["prompt_token_ids"]


class Session:
    """A Chat client, and a planner whose model writes each reply as the renderer would, in other tokens."""

    volatile = ()

    def __init__(self, model, thinks=None, returns_thoughts=True, prefix="stable", notes=None):
        self.model, self.renderer, self.prefix = model, model.checked.renderer, prefix
        self.planner = model.checked.planner(Limits(1 << 20, 1), PlannerSettings(notes=notes))
        self.offline = OfflinePlanner(self.planner)
        self.render, self.seen = Prober(self.renderer, self.renderer.stops), []
        self.system, self.tools = f"Be brief.\n{said()}\nIt is 10:00.", [tool("read"), tool("write")]
        self.history, self.returns_thoughts = [Message("user", (said(),))], returns_thoughts
        self.thinks = thinks is not False and model.checked.profile.think_tags
        has_switch = thinks is not None and model.name != "tekken"
        self.options = {"enable_thinking": thinks, "thinking": thinks} if has_switch else {}
        self.shows_tools = self.planner.traits.tools != "not shown"
        self.most_calls = 2 if model.checked.profile.format.between else 1

    @property
    def body(self):
        messages = [chat_message(one) for one in (Message("system", (self.system,)), *self.history)]
        for message in messages:
            is_empty = not message["content"] and self.model.name != "devstral"  # which refuses null
            message["content"] = None if is_empty else message["content"]
        tools = [one.definition() for one in self.tools] or None
        return {"messages": messages, "tools": tools, "chat_template_kwargs": self.options or None}

    def turn(self, calls=0, generates=True):
        """Plans it, and goes on to the next request."""
        turn = replace(
            Chat(self.body, {"x-session-id": "one"}).turn, prefix=self.prefix, volatile=self.volatile
        )
        self.plan = self.offline.plan(turn, resolve(turn, ToolPolicy(), Config()))
        self.text, self.request = self.renderer.codec.decode(self.plan.tokens), turn
        self.cached = max((shared_length(one, self.plan.tokens) for one in self.seen), default=0)
        made = [
            Call(f"id{next(_numbers):07}", "read", {"path": said()})
            for _ in range(min(calls, self.most_calls))
        ]
        reply = Message("assistant", () if calls else (said(),), said() if self.thinks else "", tuple(made))
        following = [Message("tool", (f"{said()}\n",), call_id=one.id) for one in made] or [
            Message("user", (said(),))
        ]
        generated = self.written(turn, reply, following) if generates else []
        self.offline.record(reply, generated)
        self.seen.append(self.plan.tokens + array("I", generated[:-1]))
        self.history += [reply if self.returns_thoughts else replace(reply, reasoning=""), *following]
        return self.plan

    def written(self, turn, reply, following):
        prompt, whole = (
            self.render(*turn.messages, *more, tools=turn.tools, **self.options)
            for more in ((), (reply, *following))
        )
        if not whole.startswith(prompt):
            return []
        text = re.split("|".join(map(re.escape, self.render.stops)), whole.removeprefix(prompt))[0]
        return [
            token
            for part in re.split("(?<=S)(?=aid)|(?<=Sa)(?=id)", text)
            for token in self.renderer.codec.encode(part)
        ] + [0]

    def assert_each_once(self):
        """All that was said is there, and in its order. A template may leave out thoughts."""
        thoughts = {one.reasoning for one in self.request.messages}
        found = SAID.findall(self.text)
        wanted = SAID.findall(str([(one.text, one.calls) for one in self.request.history]))
        assert len(found) == len(set(found)) and SAID.findall(self.system)[0] in found
        assert [one for one in found if one not in thoughts and one not in self.system] == wanted


def test_everything_is_found_with_no_flag(model):
    verdicts = {one.feature: one.verdict for one in model.checked.findings}
    profile, recipe = model.checked.profile, model.family
    assert "wrong" not in verdicts.values() and verdicts["notes"] == verdicts["masks"] == "yes"
    assert recipe["tool_parser"] in profile.format.parsers and profile.is_confirmed
    assert profile.think_tags or not recipe.get("reasoning_parser")
    assert not model.args.reasoning_parser or recipe.get("reasoning_parser")


@pytest.mark.parametrize(
    ("thinks", "returns_thoughts"), [(None, True), (True, True), (True, False), (False, False)]
)
def test_a_growing_conversation_has_stocks_tokens(model, thinks, returns_thoughts):
    session = Session(model, thinks, returns_thoughts, prefix="exact")
    for calls in (1, 2, 0, 1, 0, 0):
        wanted = stock_tokens(model, session.body)
        plan = session.turn(calls, generates=False)
        assert plan.tokens.tolist() == wanted and not plan.changes


EVENTS = {
    "none": lambda session: None,
    "clock": lambda session: setattr(session, "system", session.system.replace("10:00", "10:07")),
    "rule": lambda session: setattr(session, "system", f"{session.system}\nNever guess."),
    "new tool": lambda session: session.tools.insert(1, tool("grep")),
    "fewer tools": lambda session: session.tools.pop(),
    "tool order": lambda session: session.tools.reverse(),
    "later system": lambda session: session.history.append(Message("system", (said(),))),
}
NEWS = {"clock": "10:07", "rule": "Never guess.", "new tool": "The tool grep."}


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize(("thinks", "returns_thoughts"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize("last_calls", [2, 0], ids=["in a loop", "at a question"])
def test_an_event_keeps_the_history_cached_and_every_message_once(
    model, event, thinks, returns_thoughts, last_calls
):
    """A template may itself rewrite the past at a question. No event may cost more than that does."""
    lost = []
    for name in ("none", event):
        session = Session(model, thinks, returns_thoughts)
        before = [session.turn(calls) for calls in (1, 1, last_calls)][-1]
        EVENTS[name](session)
        for _ in range(2):
            plan = session.turn(1)
            session.assert_each_once()
            assert NEWS.get(name, "") in session.text or (name == "new tool" and not session.shows_tools)
            lost.append(max(len(before.tokens) - session.cached, 0))
            before = plan
    assert lost[2] <= lost[0] + CUE and lost[3] <= lost[1] + CUE
    assert lost[0] <= CUE or not last_calls


@pytest.mark.parametrize("in_head", [True, False], ids=["instructions", "first message"])
def test_floating_text_is_there_once_and_costs_only_the_exchange_after_it(model, in_head):
    session = Session(model, thinks=False)
    session.volatile, system, task = ("^Branch:",), session.system, session.history[0].text
    task = "Read it all. " * 80 + task  # a short one would be worth less than floating before it
    for number, calls in enumerate((1, 1, 1, 0, 0, 0)):
        state = f"\nBranch: b{number}x"
        session.system = system + state * in_head
        session.history[0] = Message("user", (task + state * (not in_head),))
        session.turn(calls)
        session.assert_each_once()
        assert re.findall(r"Branch: b\dx", session.text) == [state.strip()]
        cached = session.renderer.codec.decode(session.plan.tokens[: session.cached])
        assert number not in (1, 2, 3) or task.rstrip(".") in cached


def test_a_note_after_a_result_stands_outside_any_result(model):
    session = Session(model, notes="after_result")
    for _ in range(2):
        session.turn(1)
    EVENTS["clock"](session)
    session.turn(1)
    result = session.request.messages[-1].text.strip()
    between = session.text.partition(result)[2].partition("10:07")[0]
    has_no_frame = model.name in (
        "deepseek-v3.1",
        "tekken",
    )  # a system message has no tokens of its own there
    assert bool(session.render.controls_in(between)) or has_no_frame or "result>" in between


def test_a_reply_keeps_its_own_tokens_wherever_the_template_keeps_the_reply(model):
    session = Session(model, thinks=model.checked.profile.traits.reasoning != "not shown")
    first = session.turn(1)
    reply = session.seen[-1]
    session.turn(1)
    assert session.cached == len(reply) or model.name == "tekken"  # it can't render a reply alone
    assert len(reply) > len(first.tokens)


def test_breakpoints_lie_at_their_messages(model):
    from warmline.server.turn import Breakpoint

    session = Session(model)
    for calls in (1, 1):
        session.turn(calls)
    turn = replace(session.request, breakpoints=(Breakpoint(0, 1), Breakpoint(1, 1)))
    plan, decode = (
        session.planner.plan(turn, Mask("auto", turn.tools, 1, False)),
        session.renderer.codec.decode,
    )
    head, asked = (decode(plan.tokens[:offset]) for offset, _ in plan.breakpoints)
    question = turn.messages[1].text
    assert ("The tool write." in head or not session.shows_tools) and question not in head
    assert asked.rstrip().endswith(question)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("values", VALUES)
def test_the_grammar_takes_each_call_as_written_and_the_reader_gives_its_values(model, values, strict):
    profile, session = model.checked.profile, Session(model)
    tools = tuple(replace(one, strict=strict) for one in session.tools)
    calls = [Call("id0000001", "write", values), Call("id0000002", "read", VALUES[1])][: session.most_calls]
    text = session.render.calls(calls, session.tools, profile.traits.think_tags or ())
    compiler = MaskCompiler(profile.format)
    assert accepts(compiler.compile(Mask("required", tools, 2, False)), text)
    assert not accepts(compiler.compile(Mask("auto", tools[:1], 2, True)), text)
    assert not accepts(compiler.compile(Mask("none", (), 1, False)), text)
    for chunks in ([text], list(text)):
        reader = CallReader(profile.format, tools)
        fed = [(reader.feed(chunk), reader.pieces()) for chunk in chunks]
        shown, (rest, read) = "".join(own for own, _ in fed), reader.finish()
        assert not (shown + rest).strip()
        sent = "".join(piece.arguments for _, pieces in fed for piece in pieces)
        whole = "".join(json.dumps(one.arguments, ensure_ascii=False) for one in read)
        assert sent == whole or (profile.format.tags.item and whole.startswith(sent) and sent)
        assert [(one.name, one.arguments) for one in read] == [(one.name, one.arguments) for one in calls]


def test_a_call_that_breaks_its_schema_is_refused(model):
    profile, session = model.checked.profile, Session(model)
    grammar = MaskCompiler(profile.format).compile(Mask("required", tuple(session.tools), 1, False))
    for values in ({"ratio": "many"}, {"other": 1}, {"mode": "d"}, {"edits": [{"line": 1}]}):
        text = session.render.calls(
            [Call("id0000001", "read", values)], session.tools, profile.traits.think_tags or ()
        )
        assert not accepts(grammar, text)


@pytest.mark.parametrize("calls", [True, False])
def test_a_reply_with_a_thought_is_accepted_and_read_back(model, calls):
    profile, session = model.checked.profile, Session(model, thinks=True)
    made = (Call("id0000001", "read", VALUES[2]),) if calls else ()
    reply = Message("assistant", () if calls else ("It is <b>so</b>.",), "Hm, a < b.", made)
    ask, results = Message("user", ("Go.",)), [Message("tool", ("ok",), call_id=one.id) for one in made]
    options = session.options | {"tools": session.tools}
    prompt = session.render(ask, **options)
    whole = session.render(ask, reply, *results, **options | {"add_generation_prompt": calls})
    if not (profile.think_tags and whole.startswith(prompt) and reply.reasoning in whole):
        pytest.skip("the renderer writes no thought after its own cue")
    text = whole.removeprefix(prompt).rstrip().replace(BREAK, "")
    text = re.split("|".join(map(re.escape, session.render.stops)), text)[0].removesuffix("<|end|>")
    thinking = Thinking(*profile.think_tags, begun=prompt.rstrip().endswith(profile.think_tags[0]))
    mask = Mask("auto", tuple(session.tools), 1, False)
    assert accepts(MaskCompiler(profile.format).compile(mask, thinking=thinking), text)
    for chunks in ([text], list(text)):
        thoughts, reader = (
            ThoughtReader(thinking, profile.format.opener),
            CallReader(profile.format, mask.tools),
        )
        parts = [*map(thoughts.feed, chunks), thoughts.finish()]
        shown, (rest, read) = "".join(reader.feed(own) for _, own in parts), reader.finish()
        got = Message("assistant", (shown + rest,), "".join(thought for thought, _ in parts), tuple(read))
        assert got.meaning == reply.meaning


@pytest.mark.parametrize("effort", ["none", "minimal", "high", "max"])
def test_any_effort_is_served(model, effort):
    session = Session(model)
    turn = Chat(session.body | {"reasoning_effort": effort}, {}).turn
    fitted, mask = with_known_effort(turn, session.planner.traits.efforts), Mask("auto", turn.tools, 1, False)
    assert session.planner.plan(fitted, mask).tokens
    if fitted.changes:
        with pytest.raises(RequestError):
            session.planner.plan(turn, mask)


def test_a_users_text_never_becomes_a_control_token(model):
    session = Session(model)
    controls = session.renderer.codec.controls.keys()
    wanted = [token for token in session.turn(generates=False).tokens if token in controls]
    session.history = [Message("user", ("".join(sorted(session.planner.traits.frames)),))]
    assert [token for token in session.turn(generates=False).tokens if token in controls] == wanted


def test_the_docs_say_what_the_check_finds(model):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert re.search(in_the_docs(model.name, model.checked), page)


@pytest.mark.parametrize(("thinks", "floats"), [(True, False), (False, True)])
def test_an_excerpt_gives_the_whole_renderings_text_and_places(model, thinks, floats, monkeypatch):
    session, prompter, used = Session(model, thinks), Prompter._excerpted, []
    session.volatile = (r"It is \d+:\d+",) * floats

    def checked(own, given, earlier):
        if rendering := prompter(own, given, earlier):
            used.append(whole := own._whole(given))
            assert (
                "".join(one.text for one in rendering.kept) + rendering.text[rendering.start :] == whole.text
            )
            texts = {("system", 0): given.system[0], ("history", 0): given.history[0]}
            texts |= {("history", len(given.history) - 1): given.history[-1]}
            texts |= {("note", at): note for at, note in [*enumerate(given.notes)][-1:]}
            for key, part in texts.items():
                span, wanted = own._spans(rendering)(key), own._spans(whole)(key)
                assert span == wanted or (not wanted and whole.text.startswith(part.text[:9], span.start))
        return rendering

    monkeypatch.setattr(Prompter, "_excerpted", checked)
    for number, calls in enumerate([1, 0, *[1, 2] * 8, 0, 1, 0, 0, 2, 1, 1, 0, 1]):
        session.system = re.sub(r"10:\d+", f"10:{number // 3:02}", session.system)
        session.turn(calls)
    session.assert_each_once()
    assert len(used) >= 5 or model.name in LOOKS_FAR

"""Each parser gives a result or its own kind of error, whatever it is fed."""

import json
import tomllib
from contextlib import suppress

import pytest
from support.agent import Server
from support.fuzzing import REQUESTS, SCHEMA, damaged, garbled
from support.grammars import WRITERS, accepts, hermes, reply_grammar

from warmline.benchmarks.inputs import read_recording
from warmline.benchmarks.traces import read_traces
from warmline.server import names
from warmline.server.api import handover
from warmline.server.api.chat import Chat
from warmline.server.api.messages import Messages
from warmline.server.api.responses import Responses
from warmline.server.config import Config, load_config
from warmline.server.context import recitation, summary
from warmline.server.context.workspace import links, meanings, terms
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.policy import resolve
from warmline.server.masking.reader import CallReader
from warmline.server.planner.revision import Revision
from warmline.server.turn import Call, Message, RequestError, Tool

READERS = {kind.path: kind for kind in (Chat, Messages)}
READERS[Responses.path] = Responses
CONFIG = """prefix = "exact"
groups.web = ["fetch_*"]
[tools]
allow = ["@web"]
machine = "m"
[machines.m]
start = "a"
states.a = { mode = "auto", next = [{ on = "call", tools = ["@web"], to = "a" }] }
[backends.b]
url = "http://127.0.0.1:1/v1"
model = "m"
[routes]
models.big = "b"
[context]
window = 2000
"""
SKILL = "---\nname: a\ndescription: >\n  Opens: doors.\n---\n"
SKILL += "# Door\n- [ ] See [b](../b.md), 门 and a/b.py\nfrom . import b\n"


@pytest.mark.parametrize("path", REQUESTS)
def test_a_request_is_planned_or_refused(path):
    planner, planned = Server().planner, 0
    for body in [REQUESTS[path], *damaged(REQUESTS[path], 300)]:
        with suppress(RequestError):
            exchange = READERS[path](body, {})
            planned += bool(
                planner.plan(exchange.turn, resolve(exchange.turn, exchange.options.tools, Config()))
            )
    assert planned > 50


@pytest.mark.parametrize("form", ["hermes", "qwen3_coder"])
def test_a_schema_is_compiled_or_refused(form):
    compiled = 0
    for schema in damaged(SCHEMA, 100):
        for strict in (False, True):
            with suppress(RequestError):
                grammar = reply_grammar([Tool("a", None, schema, strict)], form=form)
                assert not accepts(grammar, hermes("b", {}))
                accepts(grammar, WRITERS[form]("a", {"path": "2026-01-01", "line": 2, "tags": [1, 2]}))
                compiled += 1
    assert compiled > 50


@pytest.mark.parametrize("form", WRITERS)
def test_a_reply_is_read_the_same_whole_and_in_pieces(form):
    def read(pieces):
        reader = CallReader(FORMATS[form], [Tool("a", None, SCHEMA)])
        text = "".join(map(reader.feed, pieces))
        rest, calls = reader.finish()
        return text + rest, [(call.name, call.arguments) for call in calls]

    for reply in garbled(WRITERS[form]("a", {"path": "x", "tags": [1, {"b": None}]}), 200):
        assert read([reply]) == read(reply), reply


def test_a_file_is_read_or_named_in_the_error(tmp_path):
    line = {"path": "/v1/messages", "headers": {"A": "b"}, "t": 1, "tenant": "", "body": {}}
    trace = {
        "tool_tokens": 64,
        "requests": [{"t": 1, "in": 200, "out": 1, "hash_ids": [1, 2], "stop": "a"}] * 2,
    }
    file, read = tmp_path / "input.json", 0
    for reader, texts in [
        (load_config, [CONFIG, *garbled(CONFIG, 200)]),
        (read_recording, [*map(json.dumps, damaged(line, 100)), *garbled(json.dumps(line), 100)]),
        (read_traces, map(json.dumps, damaged(trace, 200))),
    ]:
        for text in texts:
            file.write_text(text)
            try:
                read += bool(reader(file))
            except ValueError as error:
                assert str(error).startswith(str(file)), text
    assert read > 50


def test_settings_are_taken_or_refused():
    taken = 0
    for settings in damaged(tomllib.loads(CONFIG), 500):
        with suppress(ValueError):
            taken += bool(Config.model_validate(settings))
    assert taken > 20


def test_a_workspaces_text_is_read_or_refused():
    index = links.Index(["a/b.py", "b.md", "门.md"])
    for text in garbled(SKILL, 500):
        with suppress(RequestError):
            assert "\n" not in meanings.skill_line("skills/a/SKILL.md", text)
        assert set(index.referred("a/c.py", text) + index.mentioned(text[-9:], False)) <= {
            "a/b.py",
            "b.md",
            "门.md",
        }
        assert all(0 <= start <= end for start, end in terms.passages(text))
        assert all("\n" not in item for item in recitation.unticked(text) or ())
    for path in garbled("a/b/../c.md", 500):
        with suppress(RequestError):
            assert not {"", ".", ".."} & set(names.checked_path(path).split("/"))


def test_a_summary_or_a_changed_head_is_read_or_let_be():
    history = (Message("user", ("a",)), Message("assistant", calls=(Call("c", "a", {"b": 1}),)))
    for sealed in garbled(handover.seal(history), 300):
        with suppress(RequestError):
            assert handover.resume([], sealed, None, "input[0]")
    for answer in damaged(dict.fromkeys(summary.SECTIONS, "a"), 200):
        sections = summary.read_sections(json.dumps(answer))
        assert sections is None or sections.keys() == summary.SECTIONS.keys()
    head = "Today is 3 March 2026, 09:00.\nNever delete a file.\nTurn 7 of id 9f8e7d6c5b4a.\n"
    for changed in garbled(head, 300):
        revision = Revision(head, changed)
        told = [unit.text for hunk in revision.replacing for unit in revision.side(hunk, "old")]
        assert "Never delete a file." in changed or "Never delete a file." in told

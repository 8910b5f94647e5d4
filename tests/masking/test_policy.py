import pytest

from warmline.server.config import ToolPolicy, load_config
from warmline.server.masking.policy import resolve
from warmline.server.turn import Call, Message, RequestError, Tool, ToolChoice, Turn

CONFIG = """
[groups]
web = ["browser_*"]

[tools]
machine = "careful"
deny = ["browser_eval"]

[machines.careful]
start = "unread"

[machines.careful.states.unread]
deny = ["write"]
next = [{ on = "success", tools = ["read"], to = "read" }, { on = "call", tools = ["@web"], to = "browsed" }]

[machines.careful.states.read]
next = [{ on = "user", to = "answer" }]

[machines.careful.states.answer]
mode = "none"
next = [{ on = "reply", to = "unread" }]

[machines.careful.states.browsed]
allow = ["@web", "read"]
"""
TOOLS = tuple(map(Tool, ["read", "write", "shell", "browser_open", "browser_eval"]))
USER = Message("user", ("go",))


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.toml").write_bytes(text.encode())
        return load_config(tmp_path / "c.toml")

    return load


def step(name, result="fine", failed=False):
    return [
        Message("assistant", calls=(Call("1", name, {}),)),
        Message("tool", (result,), call_id="1", failed=failed),
    ]


def allowed(config, history=(), choice=None, **asked):
    mask = resolve(Turn((USER, *history), TOOLS, choice or ToolChoice()), ToolPolicy(**asked), config)
    return " ".join(tool.name for tool in mask.tools)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([], "read shell browser_open"),
        (step("read"), "read write shell browser_open"),
        (step("read", failed=True), "read shell browser_open"),
        (step("read", "Error: no such file"), "read shell browser_open"),
        (step("read", '{"error": "denied"}'), "read shell browser_open"),
        (step("browser_open") + step("read"), "read browser_open"),
        ([*step("read"), USER], ""),
        ([*step("read"), USER, Message("assistant", ("ok",)), USER], "read shell browser_open"),
    ],
)
def test_the_state_follows_from_the_history(load, history, expected):
    assert allowed(load(CONFIG), history) == expected


def test_a_request_narrows_and_never_widens(load):
    config = load(CONFIG)
    assert allowed(config, allow=["@web", "write"]) == "browser_open"
    with pytest.raises(RequestError, match="no tool is allowed"):
        allowed(config, choice=ToolChoice("required", ("write",), named=True))
    with pytest.raises(RequestError, match="state 'answer' of machine 'careful' forbids"):
        allowed(config, [*step("read"), USER], mode="required")


@pytest.mark.parametrize(
    "asked", [{"allow": ["nope"]}, {"deny": ["nope"]}, {"allow": ["@nope"]}, {"machine": "nope"}]
)
def test_an_unknown_name_in_a_request_is_refused(load, asked):
    with pytest.raises(RequestError, match="nope"):
        allowed(load(CONFIG), **asked)


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ('to = "answer"', 'to = "anwser"', r"machines.careful.states.read.next\[0\].to"),
        ('start = "unread"', 'start = "x"', "machines.careful.start"),
        ('on = "reply"', 'on = "done"', r"machines.careful.states.answer.next\[0\].on"),
        ('allow = ["@web"', 'allow = ["@net"', "machines.careful.states.browsed: there is no group"),
        ('to = "browsed"', 'to = "read"', "states.browsed: no transition"),
        ("deny = [", "denny = [", "tools.denny: unknown key"),
        ("[groups]", "[groups", "line 2"),
    ],
)
def test_a_bad_config_is_refused_with_its_place(load, old, new, place):
    with pytest.raises(ValueError, match=place):
        load(CONFIG.replace(old, new, 1))


def test_a_config_saved_on_windows_reads_the_same(load):
    assert load("\ufeff" + CONFIG.replace("\n", "\r\n")) == load(CONFIG)


def test_keys_and_keywords_read_the_same_in_any_letter_case_and_names_do_not(load):
    machine = '[{}.Mine]\n{} = "A"\nstates.A = {{ {} = "{}", allow = ["Read"] }}'
    typed = load('Prefix = "EXACT"\n' + machine.format("Machines", "START", "Mode", "Required"))
    assert typed == load('prefix = "exact"\n' + machine.format("machines", "start", "mode", "required"))
    assert typed.machines["Mine"].states["A"].allow == ["Read"]
    with pytest.raises(ValueError, match="planner: notes is given twice"):
        load('planner = { notes = "before_call", Notes = "after_result" }')

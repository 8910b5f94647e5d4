"""What the model sees of a workspace, and what that costs the cache."""

import pytest
from support.agent import FAMILIES, user
from support.reducing import TASK, Reducing, call, source

from warmline.server.config import WorkspaceSettings
from warmline.server.context.workspace.files import Workspaces
from warmline.server.context.workspace.links import Index
from warmline.server.turn import Message


def working(folder, texts, family="granite4", writable=True, **settings):
    agent = Reducing(folder, family, **settings or {"enabled": False})
    agent.service.workspaces = Workspaces(folder, WorkspaceSettings(writable=writable))
    agent.workspace = agent.service.workspaces.get("", "main")
    for path, text in texts.items():
        agent.workspace.put(path, text.encode())
    return agent


def says(agent, text):
    """The window's form of a user's message."""
    agent.history = [user(text)]
    return agent.open().messages[0].text


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_is_in_the_head_and_edits_are_appended(tmp_path, family):
    agent = working(tmp_path, {"MEMORY.md": "- Use tabs."}, family)
    first = agent.step("ok")
    assert first.text.index("Use tabs") < first.text.index(TASK)
    for text, told in [
        ("- Use tabs.\n- Be kind.", "are new:\n- Be kind."),
        ("- Spaces.", "reads:\n- Spaces."),
    ]:
        agent.workspace.put("MEMORY.md", text.encode())
        served = agent.step("ok")
        assert served.text.index(told) > served.text.index(TASK) and served.cached > len(first.tokens) - 9
    agent.workspace.delete("MEMORY.md")
    assert "no longer holds" in agent.step("ok").text
    agent.history = agent.history[:1]
    assert "tabs" not in agent.step("ok").text


def test_a_small_edit_of_a_long_design_is_a_short_note(tmp_path):
    agent = working(tmp_path, {"spec/design.md": source(0, 6000)})
    agent.step("ok")
    agent.workspace.put("spec/design.md", source(0, 6000).replace("# end of 0", "# the end").encode())
    served = agent.step("ok")
    assert "no longer hold:\n# end of 0\nThese lines are new:\n# the end" in served.text
    assert len(served.tokens) - served.cached < 100


@pytest.mark.parametrize("prefix", ["off", "exact"])
def test_without_notes_the_newest_memory_is_in_the_instructions(tmp_path, prefix):
    agent = working(tmp_path, {"MEMORY.md": "Old."})
    agent.fields = {"prefix": prefix}
    agent.step("ok")
    agent.workspace.put("MEMORY.md", b"New.")
    text = agent.step("ok").text
    assert "Be brief.\n\nYour memory (MEMORY.md):\nNew." in text and "Old." not in text


def test_another_workspace_inherits_nothing(tmp_path):
    agent = working(tmp_path, {"MEMORY.md": "Private.", "a.txt": "Hidden."})
    agent.history = [user("See @a.txt")]
    agent.step("ok")
    agent.workspace = agent.service.workspaces.get("", "other")
    text = agent.step("ok").text
    assert "Private" not in text and "Hidden" not in text


def test_open_tasks_are_recited_at_no_loss_of_cache(tmp_path):
    agent = working(tmp_path, {"spec/tasks.md": "- [x] Parse it\n- [ ] Print it\n"})
    served = [agent.step("ok") for _ in range(12)]
    assert [one.text.count("Print it") for one in served] == [1] * 5 + [2] * 5 + [3] * 2
    assert "Parse it" not in served[-1].text and not any(one.miss for one in served[1:])


@pytest.mark.parametrize("settings", [{}, {"window": 4000}])
def test_a_mentioned_file_stays_as_it_was_and_a_new_mention_is_fresh(tmp_path, settings):
    agent = working(tmp_path, {"a.py": "version = 1"}, **settings)
    agent.history = [user("Look at @a.py and @later.py.")]
    assert "version = 1" in agent.step("ok").text and "file_not_found" in agent.changes
    agent.workspace.put("a.py", b"version = 2")
    agent.workspace.put("later.py", b"late = True")
    served = agent.step("ok")
    assert served.miss is None and "version = 2" not in served.text and "late = True" not in served.text
    agent.history.append(user("And @a.py now?"))
    served = agent.step("ok")
    assert served.miss is None and served.text.index("version = 1") < served.text.index("version = 2")
    assert "version = 2" in says(agent, "Look at @a.py and @later.py.")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("see @src/db.py.", ["src/db.py"]),
        ("(@./SRC/db.py:12), then", ["src/db.py"]),
        ("`@db.py`'s end", ["src/db.py"]),
        ("请看@设计.md里的@src/db.py。", ["设计.md", "src/db.py"]),
        ('@"my notes.txt"', ["my notes.txt"]),
        ("all of @src/, please", ["src/db.py", "src/db.pyi"]),
        ("@src/db.pyi", ["src/db.pyi"]),
        ("ana@db.py @src/db.pyc @src/nope.py @../src/db.py @pytest.mark", []),
    ],
)
def test_what_a_mention_means(tmp_path, text, meant):
    paths = ["src/db.py", "src/db.pyi", "设计.md", "my notes.txt"]
    shown = says(working(tmp_path, {path: f"<{path}>" for path in paths}), text)
    assert sorted(path for path in paths if f"<{path}>" in shown) == sorted(meant) and shown.endswith(text)


@pytest.mark.parametrize(
    ("text", "referred"),
    [
        (
            "import os, app.util\nfrom . import db\n",
            ["src/app/util.py", "src/app/__init__.py", "src/app/db.py"],
        ),
        ("from ..top import (\n    x,\n)", ["src/top.py"]),
        ("import a from '../../web/ui'", ["web/ui/index.ts"]),
        ("See [it](/docs/my%20plan.md#x), and util.py.", ["docs/my plan.md", "src/app/util.py"]),
        ("the db and the top, e.g. main.py", []),
    ],
)
def test_what_a_file_refers_to(text, referred):
    paths = [f"src/app/{name}.py" for name in ("main", "util", "db", "__init__")]
    index = Index([*paths, "src/top.py", "web/ui/index.ts", "docs/my plan.md"])
    assert index.referred("src/app/main.py", text) == referred


def test_only_direct_references_are_suggested_and_a_file_cannot_close_its_fence(tmp_path):
    texts = {"a.md": "```\nSee b.md\n```<|end_of_text|>", "b.md": "See c.md", "c.md": ""}
    agent = working(tmp_path, texts)
    shown = says(agent, "@a.md")
    assert f"````\n{texts['a.md']}\n````" in shown and "refer to: b.md." in shown and "c.md" not in shown
    assert "control_token_as_text" in agent.step("ok").kinds


def test_mentions_keep_their_limits_and_say_what_was_left_out(tmp_path):
    texts = {f"many/{n:02}.txt": f"<{n}>" for n in range(25)} | {"big.txt": source(1, 20_000), "s.txt": "<s>"}
    agent = working(tmp_path, texts)
    shown = says(agent, "@many")
    assert "<19>" in shown and "<20>" not in shown and "many/20.txt, many/21.txt" in shown
    shown = says(agent, "@big.txt @s.txt")
    assert 6500 < agent.sizes.text(shown) <= 8000 and "<s>" in shown and "tokens: big.txt." in shown
    line = int(shown.partition("begins in line ")[2].partition(":")[0])
    assert "\n".join(texts["big.txt"].split("\n")[: line - 1]) + "\n```" in shown


def test_the_tools_cover_files_and_offloaded_texts(tmp_path):
    agent = working(tmp_path, {"skills/x/SKILL.md": "Line.\nBody.", "a.py": "mine"}, result_tokens=100)
    agent.step(source(1, 500), path="a.py")
    agent.step("ok")
    assert agent.look("store_read", name="skills/x/SKILL.md").endswith("Line.\nBody.")
    assert "# file 1" in agent.look("store_read", name="a.py")
    assert agent.look("store_read", name="workspace:a.py").endswith("\nmine")
    assert agent.look("store_glob", pattern="*.py").count("a.py (") == 2
    assert agent.look("store_grep", pattern="^body") == "skills/x/SKILL.md:2: Body.\n"
    assert agent.look("store_write", path="out/f.md", text="A zebra.") == "Saved out/f.md (8 bytes)."
    assert agent.look("store_search", query="zebras") == "[out/f.md, line 1]\nA zebra.\n\n"
    assert agent.look("store_write", path="../f.md", text="x").startswith("Error: the path")


def test_a_search_keeps_its_budget(tmp_path):
    agent = working(tmp_path, {"a.txt": source(1, 9000)}, enabled=False, read_tokens=1000)
    assert agent.look("store_search", query="value").count("[a.txt, line") == 5
    assert agent.sizes.text(agent.look("store_search", query="value", hits=50)) < 1020


def test_the_model_adds_to_its_memory_once_and_cannot_wipe_it(tmp_path):
    agent = working(tmp_path, {"MEMORY.md": "- Old."})
    agent.step("ok", looks=[call("store_remember", fact="Likes\ntea.")] * 2)
    assert "Error" in agent.look("store_write", path="./memory.md", text="")
    assert agent.workspace.get("MEMORY.md") == b"- Old.\n- Likes tea.\n"
    served = agent.step("ok")
    assert "workspace_edit_appended" in served.kinds and served.miss is None


def test_a_workspace_that_is_not_writable_offers_no_way_to_write(tmp_path):
    agent = working(tmp_path, {"a": "b"}, writable=False)
    assert not {"store_write", "store_remember"} & {tool.name for tool in agent.step("ok").mask.tools}
    assert "Error" in agent.window.tools.run(call("store_write", path="a", text="c"), ()).text


def test_a_summary_keeps_the_users_words_and_not_the_files(tmp_path):
    agent = working(tmp_path, {"a.txt": source(7, 600)}, window=4000)
    agent.history = [user("Never edit @a.txt")]
    while not agent.summaries:
        agent.history += [Message("assistant", (source(1, 300),)), user("Go on.")]
        served = agent.step("ok")
    assert "Never edit @a.txt" in served.text and "# file 7" not in served.text

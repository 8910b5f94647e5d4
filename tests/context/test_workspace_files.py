"""A workspace's files, limits and search."""

import sqlite3
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmline.server.config import WorkspaceSettings
from warmline.server.context.briefing import briefing
from warmline.server.context.workspace import files
from warmline.server.context.workspace.files import Workspaces
from warmline.server.context.workspace.visible import VisibleFiles
from warmline.server.database import StoreError
from warmline.server.turn import RequestError

SKILL = "---\nname: pdf\ndescription: >\n  Fills in\n  PDF forms.\n---\n# PDF\nUse qpdf.\n"


@pytest.fixture
def home(tmp_path):
    return Workspaces(tmp_path, WorkspaceSettings(quota_mb=2))


@pytest.fixture
def space(home):
    return home.get("one", "Main")


def filled(space, texts):
    for path, text in texts.items():
        space.put(path, text.encode())
    return space


def found(space, question, most=5):
    return [hit.path for hit in space.search(question, most)]


def test_a_file_comes_back_byte_for_byte_after_a_restart_and_only_to_its_own(tmp_path, home, space):
    body = "\ufeffsecret é\r\n\r\n".encode()
    space.put("docs/Café.md", body)
    again = Workspaces(tmp_path, WorkspaceSettings()).get("one", "main")
    assert again.get(unicodedata.normalize("NFD", "DOCS/café.md")) == body
    for other in (home.get("two", "main"), home.get("", "main"), home.get("one", "other")):
        assert not (other.get("docs/Café.md") or other.files() or found(other, "secret") or other.exists)
    assert (home.names("one"), home.names("two")) == (["main"], [])


@pytest.mark.parametrize(
    "path",
    ["../x", "a/../../x", "/etc/x", "a//b", "a/", "", ".", "a\\b", "a\0", "C:/x", ".GIT/config", "é" * 200],
)
def test_a_path_cannot_leave(space, path):
    for action in (space.get, space.delete, lambda path: space.put(path, b"x")):
        with pytest.raises(RequestError, match="the path"):
            action(path)


@pytest.mark.parametrize("name", ["..", "../two", ".x", "a/b", "", "a" * 65, "a\n"])
def test_a_name_cannot_leave(home, name):
    with pytest.raises(RequestError, match="workspace name"):
        home.get("one", name)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("a/b.txt", b"\x89PNG", 415, "not UTF-8 text"),
        ("a/b.txt", "text".encode("utf-16-le"), 415, "zero byte"),
        ("a/b.txt", b"x" * (1 << 20 | 1), 413, "1024 KB"),
        ("memory.md", b"x" * 70_000, 413, "64 KB"),
        ("a/B.txt", b"x", 409, "letter case"),
        ("a", b"x", 409, "a file and a folder"),
        ("a/b.txt/c", b"x", 409, "a file and a folder"),
        ("skills/x/SKILL.md", b"---\ndescription: [a\n---\n", 400, "not YAML"),
        ("skills/x/SKILL.md", b"---\ndescription: [a]\n---\n", 400, "must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause_and_changes_nothing(space, path, body, status, cause):
    space.put("a/b.txt", b"kept")
    with pytest.raises(RequestError, match=cause) as refusal:
        space.put(path, body)
    assert refusal.value.status == status and len(space.files()) == 1 and space.get("a/b.txt") == b"kept"


def test_a_full_workspace_keeps_the_old_text_and_frees_what_is_deleted(home, space, monkeypatch):
    filled(space, {"a": "." * 1_000_000, "b": "." * 1_000_000, "c": "old"})
    with pytest.raises(RequestError, match="its limit is 2 MB"):
        space.put("c", b"new " * 50_000)
    assert space.get("c") == b"old" and found(space, "old") == ["c"] and not found(space, "new")
    assert space.delete("a") and space.put("c", b"new " * 50_000) and not found(space, "old")
    monkeypatch.setattr(files, "MAX_FILES", 2)
    with pytest.raises(RequestError, match="2 files"):
        space.put("d", b"")
    monkeypatch.setattr(files, "MAX_WORKSPACES", 1)
    with pytest.raises(RequestError, match="1 workspaces"):
        home.get("one", "second").put("a", b"")
    space.destroy()
    assert home.get("one", "second").put("a", b"") and home.names("one") == ["second"]


def test_search_ranks_and_knows_stems_identifiers_and_chinese(space):
    filler = "Nothing of interest is said in this line.\n" * 100
    texts = {
        "both.md": f"{filler}\nThe connection pool retries twice.\n{filler}",
        "one.md": f"A pool for swimming.\n{filler}",
        "code.py": "def getUserName(): return MAX_ROWS",
        "设计.md": "我们的数据库连接池最多保留二十个连接。",
        "别的.md": "这个库据说连数字都接不住。",
    }
    filled(space, texts)
    assert found(space, "retrying connections in the pool")[0] == "both.md"
    assert found(space, "user name") == found(space, "getusername") == found(space, "max_rows") == ["code.py"]
    assert found(space, "连接池") == found(space, "数据库怎么连接？") == found(space, "设计") == ["设计.md"]
    assert len(found(space, "interest")) == 5 and len(found(space, "interest", 2)) == 2
    for hit in space.search("pool interest", 50):
        assert "\n".join(texts[hit.path].split("\n")[hit.line - 1 :]).startswith(hit.text)


@settings(max_examples=60)
@given(st.text('"*:^-()NEAR OR数é\0', max_size=12))
def test_a_question_is_never_query_syntax(tmp_path_factory, question):
    space = Workspaces(tmp_path_factory.getbasetemp() / "syntax", WorkspaceSettings()).get("", "a")
    space.put("a.txt", b"needle")
    assert found(space, f"needle {question}") == ["a.txt"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: f"\ufeff{text}",
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"\n\n{text}\n\n",
        lambda text: text.rstrip().replace("description", "Description").replace("[x]", "[X]"),
    ],
)
def test_files_as_people_save_them_brief_alike(home, saved):
    texts = {
        "MEMORY.md": "- Use tabs.\n- Be brief.\n",
        "skills/pdf/SKILL.md": SKILL,
        "spec/tasks.md": "- [ ] 1. Parse\n- [x] 2. Done\n  * [ ]* 3. Test\n",
    }
    clean = briefing(filled(home.get("", "clean"), texts))
    other = {path.lower() if path == "MEMORY.md" else path: saved(text) for path, text in texts.items()}
    assert briefing(filled(home.get("", "other"), other)).text == clean.text
    assert "- Fills in PDF forms. To use it" in clean.text and "qpdf" not in clean.text
    assert clean.text.endswith("- 1. Parse\n- 3. Test")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("# Title\n\nDoes a thing.\nMore.", "Does a thing."),
        ("---\nname: x\ndescription: Use when: it rains\n---\nBody", "Use when: it rains"),
        ("---\nname: x\n---\n# Only a title", "Only a title"),
    ],
)
def test_a_skills_line(space, text, line):
    assert filled(space, {"skills/x/skill.md": text}).skills() == [("skills/x/skill.md", line)]


def test_appending_keeps_a_files_spelling_and_line_ends(home, space):
    space.put("Notes.md", b"one\r\ntwo")
    assert VisibleFiles(home, "one", "main").write("notes.md", "three\n", append=True)[0].path == "Notes.md"
    assert space.get("notes.md") == b"one\r\ntwo\r\nthree\r\n"


def test_a_workspace_of_format_1_opens_and_a_later_one_is_refused(tmp_path):
    """Never rewrite the sample."""
    path = tmp_path / "default" / "old.sqlite"
    path.parent.mkdir()
    path.write_bytes((Path(__file__).parent / "workspace-1.sqlite").read_bytes())
    space = Workspaces(tmp_path, WorkspaceSettings()).get("", "old")
    assert space.get("memory.md") == "\ufeff- 数据库 uses getUser\r\n".encode() and len(space.skills()) == 1
    assert found(space, "数据") == found(space, "user") == ["MEMORY.md"]
    sqlite3.connect(path).execute("PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="format 2"):
        Workspaces(tmp_path, WorkspaceSettings()).get("", "old").files()


def test_a_file_is_stored_after_another_process_has_deleted_the_workspace(space, tmp_path):
    other = Workspaces(tmp_path, WorkspaceSettings())
    space.put("a.md", b"old")
    other.get("one", "main").destroy()
    space.put("b.md", b"new")
    assert (other.get("one", "main").get("a.md"), other.get("one", "main").get("b.md")) == (None, b"new")


def test_appends_from_several_replicas_are_all_kept(space, tmp_path):
    def append(replica):
        own = VisibleFiles(Workspaces(tmp_path, WorkspaceSettings()), "one", "main")
        for line in range(10):
            own.write("MEMORY.md", f"{replica}.{line}", append=True)

    with ThreadPoolExecutor() as threads:
        list(threads.map(append, range(3)))
    assert len(space.get("MEMORY.md").split()) == 30

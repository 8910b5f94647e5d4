"""Workspaces and their commands on the real engine."""

import os
import re
from secrets import token_hex

import pytest
from support.grammars import closed
from support.http import PATHS, PROTOCOLS, kept, one_call
from support.reducing import source
from support.sdks import Step, request

from warmline.server.cli import main

pytestmark = pytest.mark.slow

TOOLS = [{"name": "run", "parameters": closed()}]
TWO = {"authorization": "Bearer two"}


@pytest.fixture
def name():
    return token_hex(6)


@pytest.fixture
def root(name):
    return f"/v1/warmline/workspaces/{name}"


def put(client, root, texts):
    for path, text in texts.items():
        client.put(f"{root}/files/{path}", content=text).raise_for_status()


def command(client, *words):
    main([*map(str, words), "--url", str(client.base_url), "--api-key", "one"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_edits_mentions_and_recitals_leave_the_prefix_cached(client, sdks, name, root, protocol):
    texts = {"MEMORY.md": "Use tabs.", "a.py": source(0, 600), "spec/tasks.md": "- [ ] Print it"}
    put(client, root, texts | {"skills/pdf/SKILL.md": "Fills in forms.", "spec/design.md": source(1, 300)})
    own = {"workspace": name, "context": {"enabled": False, "max_steps": 0}}
    steps, before, kinds = [], 0, set()
    for number in range(7):
        made = request(protocol, "Review @a.py", steps, TOOLS, "required", 300, warmline=own)
        reply = sdks.send(protocol, made | one_call(protocol), stream=number % 2)
        assert reply.prompt > 1000 and reply.prompt - reply.prefilled >= kept(before)
        steps.append(Step(*reply.calls[0], "Done."))
        before, kinds = reply.prompt, kinds | reply.kinds
        put(client, root, {"MEMORY.md": f"Rule {number}.", "a.py": "changed"})
    assert kinds >= {"workspace_in_head", "files_attached", "workspace_edit_appended", "tasks_recited"}


def test_the_prompt_holds_a_skills_line_and_only_the_keys_own_files(client, tokenizer, name, root):
    put(
        client,
        root,
        {"MEMORY.md": "Mine alone.", "skills/a/SKILL.md": "The line.\nThe body.", "x.md": "Ours."},
    )
    made = request("chat", "See @x.md", [], [], warmline={"workspace": name}, return_token_ids=True)
    own, other = (
        tokenizer.decode(client.post(PATHS["chat"], json=made, headers=key).json()["prompt_token_ids"])
        for key in ({}, TWO)
    )
    assert all(part in own and part not in other for part in ("Mine alone.", "The line.", "Ours."))
    assert "The body." not in own
    assert client.get(f"{root}/search", params={"query": "ours"}).json()["hits"][0]["path"] == "x.md"
    for method, path in [
        ("GET", "/files/x.md"),
        ("GET", "/files"),
        ("GET", "/search?query=ours"),
        ("DELETE", ""),
    ]:
        assert client.request(method, root + path, headers=TWO).status_code == 404
    assert name not in client.get("/v1/warmline/workspaces", headers=TWO).text
    assert client.get(f"{root}/files/x.md", headers={"authorization": "Bearer none"}).status_code == 401
    assert client.delete(f"{root}/files/x.md").is_success and client.delete(root).is_success
    assert client.get(f"{root}/files/MEMORY.md").status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("%2e%2e/other/files/x", b"x", 400, "'..'"),
        ("a%2f..%2f..%2fx", b"x", 400, "'..'"),
        ("/etc/passwd", b"x", 400, "relative"),
        ("a%5Cb", b"x", 400, "backslash"),
        ("a.png", b"\x89PNG\0", 415, "a.png is not UTF-8 text"),
        ("big.txt", b"x" * 2_000_000, 413, "big.txt is larger than 1 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(client, root, path, body, status, cause):
    response = client.put(f"{root}/files/{path}", content=body)
    assert response.status_code == status and cause in response.json()["error"]["message"]
    assert client.get(f"{root}/files").status_code == 404


def test_push_and_pull_copy_exactly_and_lose_no_newer_file(client, name, root, tmp_path, capsys):
    texts = {"a b/é#?%20.md": "\ufeffone\r\n".encode(), "empty": b"", "MEMORY.md": b"- Old.\n"}
    here, there = tmp_path / "here", tmp_path / "there"
    for path, body in (texts | {".env": b"KEY=1", "logo.png": b"\x89PNG", "../secret": b"no"}).items():
        (here / path).parent.mkdir(parents=True, exist_ok=True)
        (here / path).write_bytes(body)
    (here / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(SystemExit, match="1"):
        command(client, "workspace", "push", name, here)
    output = capsys.readouterr()
    assert (
        "logo.png is not UTF-8" in output.err and "link leads out" in output.err and "3 copied" in output.out
    )
    command(client, "workspace", "pull", name, there)
    assert {str(p.relative_to(there)): p.read_bytes() for p in there.rglob("*") if p.is_file()} == texts

    put(client, root, {"MEMORY.md": "- Learned."})
    with pytest.raises(SystemExit):
        command(client, "workspace", "push", name, there)
    assert client.get(f"{root}/files/MEMORY.md").text == "- Learned."
    os.utime(there / "MEMORY.md", (2e9, 2e9))
    with pytest.raises(SystemExit):
        command(client, "workspace", "pull", name, there)
    command(client, "workspace", "pull", name, there, "--force")
    assert (there / "MEMORY.md").read_text() == "- Learned."


def test_even_random_logits_write_requirements_in_the_ears_form(client, name, root):
    command(client, "spec", name, "A to-do list", "--items", 2)
    lines = client.get(f"{root}/files/spec/requirements.md").text.split("\n")[4:-1]
    assert lines and all(re.fullmatch(r"\d\. WHEN .+ THE SYSTEM SHALL .+\.", line) for line in lines)
    assert len(client.get(f"{root}/files").json()["files"]) == 1
    with pytest.raises(SystemExit, match="nothing was written"):
        command(client, "spec", name, "--all", "--max-tokens", 5)
    assert len(client.get(f"{root}/files").json()["files"]) == 2
    command(client, "spec", name, "--items", 2)
    assert "\n- [ ] 1. " in client.get(f"{root}/files/spec/tasks.md").text
    with pytest.raises(SystemExit, match="whole spec already"):
        command(client, "spec", name, "A to-do list")

"""What an earlier version stored, or handed to a client, still opens. Never rewrite these samples."""

import sqlite3
from pathlib import Path

from support.agent import user
from support.reducing import Reducing

from warmline.server.api.handover import resume
from warmline.server.turn import Call, Message

HERE = Path(__file__).parent
CALL = Call("c1", "read_file", {"path": "é.txt"})
BODY = "".join(f"line {number}\r\n" for number in range(60))
HISTORY = [user("Read é.txt."), Message("assistant", calls=(CALL,)), Message("tool", (BODY,), call_id="c1")]


def test_a_store_of_format_1_replays_its_window(tmp_path):
    sqlite3.connect(tmp_path / "store.sqlite").executescript((HERE / "store-1.sql").read_text())
    agent = Reducing(tmp_path)
    agent.history = HISTORY
    assert [message.change for message in agent.open().messages] == ["", "", "result_offloaded"]
    assert agent.look("store_read", name="é.txt").partition("\n")[2] == BODY


def test_a_summary_of_format_1_gives_its_history():
    assert resume([], (HERE / "handover-1.txt").read_text().strip(), None, "input[0]") == HISTORY

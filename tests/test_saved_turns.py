"""Turns that outlast a restart, in the real service on a scripted engine."""

import asyncio
import os
import pickle
import subprocess
import sys

import pytest
from support.agent import tool
from support.reducing import Reducing

from warmline.server.serving.saved import SavedTurns
from warmline.server.turn import hashed
from warmline.server.users import EndUser

RULES = " ".join(f"Rule {number} is to be careful." for number in range(50))


class Restarting(Reducing):
    def __init__(self, folder, family="granite4", **fields):
        self.saved = None
        super().__init__(folder, family, enabled=False)
        self.fields = {"prefix": "stable"} | fields

    def restart(self, stamp="ours"):
        if self.saved:
            self.settle()
            self.saved.close()
        super().restart(saved := SavedTurns(self.folder / "turns", 1 << 24, stamp))
        self.saved = saved

    def settle(self):
        """A turn is filed after its reply has been sent."""
        self.service.conversations._threads.of("").submit(self.saved.write).result()

    def tick(self, number):
        self.system = f"Time: 09:{number:02}\n\n{RULES}"
        return self.step(f"Result {number}.", reasoning="Think.")

    @property
    def files(self):
        return list(self.folder.glob("turns/*/*/*"))


@pytest.mark.parametrize("family", ["granite4", "thinking", "smollm3"])
def test_the_next_prompt_is_what_it_would_have_been(tmp_path, family):
    agent = Restarting(tmp_path, family)
    for number in range(5):
        agent.tick(number)
        agent.tools = [tool("read_file"), tool(f"tool{number}")]
    agent.system, conversation = f"Time: 10:00\n\n{RULES}", agent.report.conversation

    def planned():
        turn, _ = asyncio.run(agent.service.conversations.resolved(agent.request()[0]))
        turn, mask = asyncio.run(agent.service._settle(turn, agent.request()[1]))
        return turn.conversation.id, agent.planner.plan(turn, mask, counting=True).tokens

    expected = planned()
    agent.restart()
    assert planned() == expected and expected[0] == conversation
    agent.restart("another release")
    assert planned()[1] != expected[1] and not agent.files


def test_a_long_conversation_is_saved_and_counted_in_the_ledger(tmp_path):
    agent = Restarting(tmp_path)
    for _ in range(400):
        agent.step("ok")
    agent.restart()
    assert agent.planner.ledger.meter.used > 400 * 1600


def test_a_deleted_conversation_leaves_no_file_and_its_name_stays_its_users(tmp_path):
    owner, other = EndUser.of(["owner"]), EndUser.of(["other"])
    agent = Restarting(tmp_path, name="talk", end_user=owner)
    agent.tick(0)
    agent.restart()
    conversations = agent.service.conversations
    assert (conversations.find("", "talk", owner), conversations.find("", "talk", other)) == ("talk", "")
    agent.tick(1)
    assert agent.files and asyncio.run(conversations.forget("", "talk"))
    agent.settle()
    assert not agent.files


def test_a_file_can_make_nothing_but_our_values(tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    agent = Restarting(tmp_path)
    agent.saved._files.write("owner", "ours", b"\0" + pickle.dumps(Command()))
    agent.restart()
    assert not (tmp_path / "made").exists() and not agent.files


def test_hashes_are_the_same_in_another_process():
    code = "from warmline.server.turn import hashed; print(hashed('a line'))"
    assert int(subprocess.check_output([sys.executable, "-P", "-c", code])) == hashed("a line")

"""Where a steering message stands in later turns, and which reply it goes to."""

import pytest
from support.agent import tool, user
from support.reducing import Reducing, call
from support.scripted import served

from warmline.server.backends.backend import Caller
from warmline.server.serving.steering import Inboxes
from warmline.server.turn import Conversation, Message, RequestError, Turn

WORDS = "Skip the tests folder."


def deferred(agent, reply):
    agent.engine.reason = "length"
    agent.history.append(agent.serve(reply, steer=WORDS))
    assert "steer_deferred" in agent.changes


def test_a_late_message_joins_the_next_one_for_a_template_that_demands_turns(tmp_path):
    agent = Reducing(tmp_path, "strict", enabled=False)
    deferred(agent, Message("assistant", ("It ran out of",)))
    agent.history.append(user("Go on."))
    assert f"{WORDS}\nGo on." in agent.step("ok").text


def test_a_recitation_does_not_undo_a_steer(tmp_path):
    agent, reply = Reducing(tmp_path, recite_every=3), Message("assistant", calls=(call("run"),))
    deferred(agent, reply)
    agent.history.append(Message("tool", ("ok",), call_id=reply.calls[0].id))
    runs = [agent.step("ok") for _ in range(4)]
    assert runs[-1].text.count(WORDS) == 2 and not any(one.miss for one in runs)


def test_a_conversations_id_means_the_agents_reply_and_nothing_stays_behind():
    inboxes, words = Inboxes(), (user("Hi"),)
    with (
        inboxes.open(Turn(words, (tool("a"),), conversation=Conversation("c")), "agent"),
        inboxes.open(Turn(words, conversation=Conversation("c"), sampling={"n": 2}), "title") as title,
    ):
        assert inboxes.find("", "c").reply_id == "agent" and inboxes.find("other", "c") is None
        with pytest.raises(RequestError, match="several choices"):
            title.post(WORDS)
    assert not any(inboxes.find("", name) for name in ("c", "agent", "title"))


def test_by_default_a_steered_thought_stays_and_earlier_ones_do_not_return(tmp_path):
    agent = Reducing(tmp_path, "thinking", enabled=False)
    agent.fields = {"prefix": "auto"}
    agent.history += [Message("assistant", ("Hello.",), "Old thought."), user("Go on.")]
    posts = [WORDS]
    agent.engine.replies += [Message("assistant", reasoning="New thought."), Message("assistant", ("Done.",))]
    agent.engine.meanwhile = lambda job: posts and job.check.inbox.post(posts.pop())
    served(agent.service, *agent.request(), Caller("reply", None))
    (first, _), (second, _) = agent.engine.runs
    text = agent.planner.encoder.decode(second.tokens)
    assert "New thought." in text and WORDS in text and "Old thought." not in text
    assert second.tokens[: len(first.tokens)] == first.tokens

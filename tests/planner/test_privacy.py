"""Two end users share an API key and their first words. Neither's text may reach the other."""

from dataclasses import replace

import pytest
from support.agent import Agent, Server, user

from warmline.server.turn import Message, Turn

SECRETS = [
    ("Card: 4111 1111", "Card: 5500 0000"),
    ("Born: 1987-03-02", "Born: 1990-11-30"),
    ("Balance: 1987.50", "Balance: 2011.10"),
    ("It expires 04/2027", "It expires 05/2028"),
    ("Name: April", "Name: August"),
]
SHARED_KEY = {"name": "k", "cache_key": "k"}
NAMES = [
    ({}, {}),
    (SHARED_KEY, SHARED_KEY),
    ({"name": "a"}, {"name": "b"}),
    ({"name": "a"}, {}),
    ({"name": "k"}, SHARED_KEY),
    ({"name": "c", "user": "ann"}, {"name": "c", "user": "bob"}),
    ({"name": "c", "user": "ann"}, {"name": "c"}),
]


@pytest.fixture(scope="module")
def server():
    return Server()


@pytest.mark.parametrize(("first", "second"), NAMES)
@pytest.mark.parametrize(("secret", "other"), SECRETS)
def test_a_stranger_gets_the_templates_own_prompt(server, request, secret, other, first, second):
    ann = Agent(server, f"Be brief.\n{secret}", tenant=request.node.name, **first)
    bob = Agent(server, f"Be brief.\n{other}", tenant=request.node.name, **second)
    for _ in range(3):
        for agent in (ann, bob):
            turn = agent.turn
            assert list(agent.answer().plan.tokens) == server.plain(turn)


def test_another_user_outweighs_an_id_that_we_issued():
    ann = Agent(Server(), "Card: 4111", user="ann")
    ann.step()
    ann.system, ann.fields["user"] = "Card: 5500", "bob"
    assert "4111" not in ann.step().text


def test_users_who_go_on_from_one_shared_call_are_strangers_to_each_other():
    ann = Agent(Server(), "Be brief.")
    ann.step()
    ann.system = "You serve a client.\nCard: 4111"
    bob = Agent(ann.server, "You serve a client.\nCard: 5500")
    bob.history = list(ann.history)
    ann.answer()
    assert "4111" not in bob.answer().text


def test_a_cited_reply_is_proof_for_whoever_cites_it():
    server = Server()
    ann, bob = Agent(server, "It is 10:00."), Agent(server, "It is 10:00.")
    ann.answer()
    bob.history = list(ann.history)
    ann.system = bob.system = "It is 10:01."
    ann.fields["cited"], bob.fields["cited"] = (server.reply_id,), ("resp_guessed",)
    assert "10:00" not in server.serve(bob.turn, Message("assistant")).text
    ann.history[-1] = user("And then?")
    assert ann.answer().kinds == {"value_appended"}


def test_the_name_on_a_system_message_is_not_kept_for_another():
    server = Server()
    for name in ("ann", "bob"):
        turn = Turn((Message("system", ("Be brief.",), name=name), user("Hi")))
        assert server.serve(turn, Message("assistant")).plan.view.shown.names == [name]


@pytest.mark.parametrize("examples", [[], [user("Hi"), Message("assistant", ("Hello.",))]])
@pytest.mark.parametrize("named", [{}, {"name": "ann"}])
def test_a_stranger_is_never_given_anothers_conversation_id(examples, named):
    server = Server()
    ann, bob = Agent(server, "Card: 4111", **named), Agent(server, "Card: 5500")
    ann.history, bob.history = ([*examples, *agent.history] for agent in (ann, bob))
    ids = [[agent.answer().conversation.id for agent in (ann, bob)] for _ in range(3)]
    assert not {own for own, _ in ids} & {own for _, own in ids}


def test_a_conversation_with_no_name_and_no_twin_keeps_its_id():
    agent = Agent(Server())
    ids = {agent.answer(f"Question {number}.").conversation.id for number in range(3)}
    agent.history[0] = replace(agent.history[0], parts=("Edited.",))
    assert ids == {agent.answer().conversation.id}

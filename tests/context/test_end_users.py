"""What is found by a name, or written by the model, is one end user's."""

import pytest
from support.reading import HELLO, anthropic, chat
from support.reducing import Reducing, call

from warmline.server.context.workspace.visible import VisibleFiles
from warmline.server.serving.names import Names
from warmline.server.turn import Ambiguous, Message, RequestError
from warmline.server.users import NOBODY, EndUser

ALICE, BOB = EndUser.of(["alice"]), EndUser.of(["bob"])
SPEC = "spec/requirements.md"


@pytest.fixture
def agent(tmp_path):
    agent = Reducing(tmp_path, enabled=False)
    agent.workspace = agent.service.workspaces.get("", "desk")
    agent.workspace.put("MEMORY.md", b"- Use tabs.")
    agent.workspace.put(SPEC, b"Be fast.")
    agent.begun = list(agent.history)
    return agent


def prompt(agent, user, *looks):
    agent.fields, agent.history = {"end_user": user, "user": user.key}, list(agent.begun)
    return agent.step("ok", looks=looks).text


def files(agent, user):
    return VisibleFiles(agent.service.workspaces, "", "desk", user)


def test_what_the_model_writes_for_one_user_reaches_no_other(agent):
    remember = call("store_remember", fact="Alice is in Oslo.")
    prompt(agent, ALICE, remember, call("store_write", path="skills/a/SKILL.md", text="Skiing in Oslo."))
    assert "- Use tabs.\n- Alice is in Oslo." in (own := prompt(agent, ALICE)) and "Skiing" in own
    assert files(agent, ALICE).search("Oslo", 5)
    looks = (
        call("store_grep", pattern="Osl."),
        call("store_search", query="skiing"),
        call("store_glob", pattern="*"),
    )
    for other in (BOB, NOBODY):
        seen = prompt(agent, other, *looks)
        assert "Use tabs." in seen and "Oslo" not in seen and "SKILL" not in seen


def test_a_users_copy_hides_the_tenants_file_until_that_is_changed(agent):
    prompt(agent, ALICE, call("store_write", path=SPEC.upper(), text="Be kind.", append=True))
    assert (
        files(agent, ALICE).text(SPEC) == "Be fast.\nBe kind." and files(agent, BOB).text(SPEC) == "Be fast."
    )
    assert [hit.path for hit in files(agent, ALICE).search("fast", 5)] == [SPEC]
    agent.workspace.put(SPEC, b"Be right.")
    assert files(agent, ALICE).text(SPEC) == "Be right." and not files(agent, ALICE).search("kind", 5)


def test_a_replaced_file_is_listed_and_its_text_can_be_had_back(agent):
    prompt(
        agent, NOBODY, call("store_write", path=SPEC, text="Gone."), call("store_write", path="a", text="A")
    )
    listed = {(one.kind, one.where) for one in agent.report.changes}
    assert listed >= {("file_replaced", SPEC), ("file_written", "a")}
    (earlier,) = agent.workspace.earlier()
    assert (earlier.path, agent.workspace.earlier_text(earlier.id)) == (SPEC, b"Be fast.")
    assert agent.workspace.delete(SPEC) and not agent.workspace.earlier()


def test_a_model_that_keeps_writing_does_not_push_the_first_text_out(agent):
    agent.service.workspaces.settings = agent.workspace.settings.model_copy(update={"quota_mb": 0.01})
    for number in range(9):
        files(agent, NOBODY).write(SPEC, f"{number}" * 3000, append=False)
    kept = [agent.workspace.earlier_text(one.id)[:8] for one in agent.workspace.earlier()]
    assert kept == [b"Be fast.", b"5" * 8, b"6" * 8, b"7" * 8]


def test_a_user_has_a_share_of_the_quota_and_goes_with_the_workspace(agent):
    workspaces = agent.service.workspaces
    with pytest.raises(RequestError, match="its limit is 4 MB"):
        for number in range(5):
            files(agent, ALICE).write(f"{number}", "x" * 1_000_000, append=False)
    VisibleFiles(workspaces, "", "new", BOB).write("a", "A", append=False)
    assert workspaces.names("") == ["desk", "new"]
    agent.workspace.destroy()
    assert workspaces.names("") == ["new"] and not files(agent, ALICE).files()


def test_a_name_leads_each_user_to_their_own_conversation():
    names, carol = Names(), EndUser.of(["carol", "hash of carol"])
    ids = [names.claim("t", "chat", user) for user in (ALICE, BOB, carol, NOBODY)]
    asking = ALICE, BOB, EndUser.of(["carol"]), EndUser.of([""])
    assert len({*ids}) == 4 and [names.find("t", "chat", user) for user in asking] == ids
    assert names.find("t", "chat", EndUser.of(["dan"])) is None and names.find("t", ids[1], ALICE) is None
    assert names.claim("t", ids[1], ALICE) not in ids
    with pytest.raises(Ambiguous):
        names.find("t", "chat", None)
    for one in ids[1:]:
        names.forget("t", one)
    assert names.find("t", "chat", None) == "chat"


@pytest.mark.parametrize("form", ["user_%s_account__session_%s", '{"device_id":"%s","session_id":"%s"}'])
def test_a_user_of_claude_code_is_the_same_in_each_session(form):
    def user(device, session):
        return anthropic(HELLO, metadata={"user_id": form % (device, session * 36)}).end_user

    assert user("a", "1") == user("a", "2") != user("b", "1")


def test_each_protocol_names_a_user_alike():
    named = chat(HELLO, user="alice"), chat(HELLO, safety_identifier="alice")
    assert {one.end_user for one in (*named, anthropic(HELLO, metadata={"user_id": "alice"}))} == {ALICE}


def test_a_steering_message_outlasts_a_restart_after_which_another_user_comes_first(tmp_path):
    agent = Reducing(tmp_path, enabled=False)

    def serve(user, *texts, steer=None):
        agent.fields = {"name": "chat", "end_user": user, "user": user.key}
        return agent.serve(*(Message("assistant", (text,)) for text in texts), steer=steer)

    serve(ALICE, "Hello.")
    agent.engine.reason = "length"
    agent.history += [serve(BOB, "Begun.", steer="Skip the tests."), Message("user", ("Go on.",))]
    agent.restart()
    serve(BOB, "Done.")
    assert "Skip the tests." in agent.served[-1].text

"""Several runs of the model as one reply."""

from warmline.server.reply import Delta, End, Ending, Report, Start, Usage
from warmline.server.serving.accumulator import ReplyAccumulator
from warmline.server.turn import Call, Message, Turn

OURS, THEIRS = Call("1", "ours", {}), Call("2", "theirs", {})


def run(reply, text, calls, usage):
    chunk = {"choices": [{"delta": {"role": "assistant", "content": text}}]}
    ending = Ending(Message("assistant", (text,), calls=calls), "tool_calls" if calls else "stop", None)
    events = [Start(usage), Delta("", text, chunk), End((ending,), usage, {}, Report("id", None, ()))]
    return [sent for event in events for sent in reply.add(event, ())]


def joined(**sampling):
    return ReplyAccumulator(Turn((), sampling=sampling), "ours".__eq__)


def test_the_stream_and_the_whole_reply_agree_and_hold_none_of_our_calls():
    reply = joined()
    sent = run(reply, "I'll look.", (OURS,), Usage(100, 64, 32, 10))
    sent += run(reply, "", (OURS,), Usage(150, 96, 32, 10))
    sent += run(reply, "Found.", (OURS, THEIRS), Usage(200, 160, 32, 5))
    end = reply.end()
    assert [type(event) for event in sent] == [Start, Delta, Delta, Delta]
    assert "".join(delta.text for delta in sent[1:]) == end.endings[0].message.text == "I'll look.\n\nFound."
    assert end.endings[0].message.calls == (THEIRS,) and end.usage == Usage(200, 70, 96, 25)


def test_the_runs_share_the_limit_on_output():
    reply = joined(max_tokens=30)
    run(reply, "", (OURS,), Usage(100, output=20))
    assert reply.may_go_on and reply.limited(Turn(())).sampling["max_tokens"] == 10
    run(reply, "", (OURS,), Usage(150, output=10))
    assert not reply.may_go_on and reply.end().endings[0].reason == "length"

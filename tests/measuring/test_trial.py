"""The measuring's procedure, on models whose answers are scripted. tests/engine has real ones."""

import asyncio
from dataclasses import replace

import pytest
from support.agent import FAMILIES, Server

from warmline.server.measuring import cases, trial
from warmline.server.measuring.trial import PLACEMENTS, Trial, fingerprint_of, plan_of
from warmline.server.measuring.verdicts import Score, Verdicts, judged, latest, load, path_of, save
from warmline.server.planner.rewrites import NONE, Rewrite, Rewrites
from warmline.server.turn import Call, Message

KINDS = {
    Rewrite.CHAT_FLOATING: {"text_floated"},
    Rewrite.CHAT_NOTE: {"value_appended", "old_text_kept"},
    Rewrite.LOOP_FLOATING: {"text_floated"},
    Rewrite.LOOP_NOTE: {"value_appended"},
    Rewrite.TOOL_APPENDED: {"tool_appended"},
    Rewrite.TOOL_MASKED: {"tool_kept_and_masked"},
    Rewrite.HEAD_MOVED: {"varying_part_moved"},
}
# Each group, with the rewrites under which it is run.
RUNS = [({rewrite}, groups) for rewrite, groups in trial._GROUPS.items()] + [
    ({base, wider}, groups)
    for wider, pair in trial._WIDER.items()
    for bases, groups in zip((trial._CHATS, trial._LOOPS), pair, strict=True)
    for base in bases
]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(cases, "SIZE", 8)


def measured(is_confused, known=None, **settings):
    """The verdicts on a model that is right unless `is_confused(plan, text)`, and the prompts that it got."""
    planner, prompts = Server(**settings).planner, []
    made = (group(number) for _, own in RUNS for group in own.values() for number in range(cases.SIZE))
    by_request = {repr((case.turns[-1].messages, case.turns[-1].tools)): case for case in made}

    def reply(plan):
        case = by_request[repr((plan.request.turn.messages, plan.request.turn.tools))]
        prompts.append(text := planner.encoder.decode(plan.tokens))
        if is_confused(plan, text):
            return Message("assistant", calls=(Call("1", "other", {}),))
        calls = (Call("1", case.tool, {"value": case.wanted}),) if case.tool else ()
        return Message("assistant", (case.wanted,), calls=calls)

    async def answer(plans):
        return [*map(reply, plans)]

    async def last():
        return [one async for one in Trial(planner, answer).verdicts(known or Verdicts())][-1]

    return asyncio.run(last()), prompts


@pytest.mark.parametrize("family", FAMILIES)
def test_each_case_shows_the_model_the_rewrite_that_it_stands_for(family):
    planner = Server(family).planner
    for on, groups in RUNS:
        (base,) = on & KINDS.keys()
        if planner.traits.tools == "not shown" and base not in trial._CHATS:
            continue
        if planner.traits.tools == "before the system text" and base == Rewrite.HEAD_MOVED:
            continue  # nothing would be gained, so nothing moves
        for name, group in groups.items():
            for case in map(group, range(0, 32, 1 if family == "granite4" else 11)):
                kinds = {change.kind for change in plan_of(planner, case, Rewrites(frozenset(on))).changes}
                assert kinds & KINDS[base] and not plan_of(planner, case, NONE).changes, (on, name, case)


def test_a_model_that_takes_every_rewrite_gets_them_all_in_the_cheapest_placement():
    known, prompts = measured(lambda plan, text: False)
    assert known.measured and known.rewrites == Rewrites(frozenset(Rewrite), PLACEMENTS[0])
    assert len(prompts) < sum(2 * one.cases for one in known.verdicts.values())  # plain ones are shared


def test_a_model_that_fails_the_plain_cases_ends_at_exact_after_a_few():
    known, prompts = measured(lambda plan, text: True)
    assert known.measured and known.rewrites == NONE and len(prompts) == 8


def test_the_next_placement_is_tried_and_only_what_confuses_the_model_is_off():
    def is_confused(plan, text):
        return "the tool's result.\n</tool_response>" in text or "has changed to" in text

    known, _ = measured(is_confused)
    assert known.rewrites == Rewrites(frozenset(Rewrite) - {"chat_note", "loop_note"}, "after_result")
    assert known.verdicts["chat_note"].reason == "recalls a name that it only heard: 0 of 8, against 8"


def test_a_placement_that_the_config_names_is_the_only_one_tried():
    known, _ = measured(lambda plan, text: False, notes="before_call")
    assert known.rewrites.placement == "before_call"


def test_it_goes_on_from_the_verdicts_that_are_known():
    off = Verdicts(verdicts={one: judged([]) for one in Rewrite if one != Rewrite.CHAT_NOTE})
    known, _ = measured(lambda plan, text: False, off)
    assert known.rewrites.on == {Rewrite.CHAT_NOTE}


@pytest.mark.parametrize(
    ("rights", "on"),
    [
        ([(30, 30), (30, 30)], True),
        ([(30, 26), (26, 30)], True),
        ([(30, 25), (20, 32)], False),  # no gain elsewhere makes up for a group
        ([(30, 29), (30, 29)], True),
        ([(30, 28), (30, 29)], False),
        ([(15, 32), (16, 32)], False),  # nothing is learned of a model that can't do the task
    ],
)
def test_the_margins(rights, on):
    assert judged(Score(group="g", cases=32, right_without=a, right_with=b) for a, b in rights).on == on


def test_verdicts_are_kept_and_a_damaged_file_counts_as_none(tmp_path):
    score = Score(group="g", cases=32, right_without=30, right_with=31)
    known = Verdicts(model="m", verdicts={Rewrite.LOOP_NOTE: judged([score], "in_result")})
    save(path := path_of(tmp_path, "abc"), known)
    assert load(path) == latest(tmp_path, "m") == known and latest(tmp_path, "other") is None
    path.write_text("\ufeff" + path.read_text().replace("\n", "\r\n"))
    assert load(path) == known
    for damaged in (b"", b"[]", b"\xff", path.read_bytes().replace(b"loop_note", b"unknown")):
        path.write_bytes(damaged)
        assert load(path) is None


def test_the_fingerprint_follows_the_template_the_placement_and_the_cases(monkeypatch):
    def of(*family, **settings):
        return fingerprint_of(Server(*family, **settings).planner)

    known = [of(), of("strict"), of(notes="before_call")]
    assert of() == known[0]
    monkeypatch.setitem(cases.CHAT, "says the value", lambda number: replace(cases.says(number), wanted="x"))
    assert len({*known, of()}) == 4

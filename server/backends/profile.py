"""What Warmline can do for a model. All of it is found by rendering and reading back, with no weights."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix

from warmline.server.masking.derivation import SAMPLE, TOOLS, confirmed_format, reads_back
from warmline.server.masking.formats import FORMATS, CallFormat, find_format
from warmline.server.rendering.codec import any_of
from warmline.server.rendering.probe import THINKING_ON, Prober, Traits, probe
from warmline.server.rendering.renderer import Renderer
from warmline.server.turn import Message

THOUGHTFUL = Message("assistant", ("PROBEANSWER",), "PROBETHOUGHT")


@dataclass(frozen=True)
class ModelProfile:
    """A model's ways with prompts, calls and thoughts."""

    traits: Traits
    format: CallFormat | None
    is_confirmed: bool  # the renderer writes calls, and `format` reads them back
    think_tags: tuple[str, str] | None
    wraps_answers: bool = False  # in markup that we have no format for, so vLLM's parsers read whole replies

    @property
    def markers(self) -> list[str]:
        """Texts whose control tokens a reply may hold."""
        return [*(self.format.markers if self.format else ()), *(self.think_tags or ())]


def profile_of(renderer: Renderer, stops: Collection[int] = (), parser: str | None = None) -> ModelProfile:
    """`parser` is the operator's `--tool-call-parser`. It overrules what is found, if we have its format."""
    traits, render = probe(renderer, stops), Prober(renderer, stops)
    write = partial(render.calls, tools=TOOLS, think_tags=traits.think_tags or ())
    named = [row for row in FORMATS.values() if parser in row.parsers]
    form = next((row for row in named if reads_back(row, write)), None) if named else confirmed_format(write)
    is_confirmed = form is not None
    if form is None and (named or (parser is None and write(SAMPLE[:1]) is None)):
        # A renderer that never writes a call may still tell the model how to.
        told = renderer.source + render(Message("user", (".",)), tools=TOOLS)
        form = find_format(told, parser)
    channels = form and form.channels
    if not channels and _wraps_answers(render, traits.think_tags):
        return ModelProfile(replace(traits, think_tags=None), None, False, None, wraps_answers=True)
    return ModelProfile(
        traits, form, is_confirmed, (channels.thought, channels.then) if channels else traits.think_tags
    )


def written_answer(render: Prober) -> str:
    """What the model would write after its cue, to think and then answer."""
    ask = Message("user", (".",))
    cue, whole = (
        render(ask, **THINKING_ON),
        render(ask, THOUGHTFUL, add_generation_prompt=False, **THINKING_ON),
    )
    return any_of(render.stops).split(whole[len(commonprefix([cue, whole])) :])[0]  # noqa: RUF071 (not paths)


def _wraps_answers(render: Prober, tags: tuple[str, str] | None) -> bool:
    """Whether more than a closing tag stands between a thought and its answer."""
    between = re.search(f"{THOUGHTFUL.reasoning}(.*){THOUGHTFUL.text}", written_answer(render), re.DOTALL)
    return bool(between and tags and between[1].replace(tags[1], "", 1).strip())

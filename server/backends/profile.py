"""What Warmline can do for a model. All of it is found by rendering and reading back, with no weights."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from warmline.server.masking.derivation import SAMPLE, TOOLS, confirmed_format, reads_back
from warmline.server.masking.formats import FORMATS, CallFormat, find_format
from warmline.server.rendering.probe import Prober, Traits, probe
from warmline.server.rendering.renderer import Renderer
from warmline.server.turn import Message


@dataclass(frozen=True)
class ModelProfile:
    """A model's ways with prompts, calls and thoughts."""

    traits: Traits
    format: CallFormat | None
    is_confirmed: bool  # the renderer writes calls, and `format` reads them back
    think_tags: tuple[str, str] | None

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
    return ModelProfile(
        traits, form, is_confirmed, (channels.thought, channels.then) if channels else traits.think_tags
    )

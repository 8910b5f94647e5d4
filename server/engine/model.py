"""What the server will do for its model. Whatever fails a check is turned off, with the reason."""

import base64
import io
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from PIL import Image as Pillow

from warmline.kernels.vocabulary import Vocabulary
from warmline.server.backends.checks import Checks, Finding, Verdict, guarded
from warmline.server.backends.profile import ModelProfile, profile_of
from warmline.server.config import PlannerSettings
from warmline.server.engine.images import Images
from warmline.server.engine.parsers import holds_names
from warmline.server.engine.renderers import VllmRenderer
from warmline.server.masking.policy import NO_CALLS
from warmline.server.planner.plan import Limits
from warmline.server.planner.planner import Planner
from warmline.server.rendering.template import chat_message
from warmline.server.turn import Message, Turn

_FLAGS = "Name its format with --tool-call-parser"


@dataclass(frozen=True)
class CheckedModel:
    """A model's renderer and profile, and how its checks went."""

    renderer: VllmRenderer
    profile: ModelProfile
    findings: list[Finding]

    def allows(self, feature: str) -> bool:
        return any(one.feature == feature and one.verdict == "yes" for one in self.findings)

    def is_wrong(self, feature: str) -> bool:
        return any(one.feature == feature and one.verdict == "wrong" for one in self.findings)

    def planner(
        self, limits: Limits, settings: PlannerSettings, clock: Callable[[], datetime] = datetime.now
    ) -> Planner | None:
        if not self.allows("prompts"):
            return None
        traits, tags = self.profile.traits, self.profile.think_tags
        traits = replace(
            traits, takes_notes=self.allows("notes"), keeps_tokens=not self.is_wrong("own tokens")
        )
        think_end = tags[1] if tags else "</think>"
        return Planner(
            self.renderer,
            limits,
            settings,
            can_mask=self.allows("masks"),
            think_end=think_end,
            clock=clock,
            traits=traits,
        )


async def checked(renderer: VllmRenderer, args: Namespace) -> CheckedModel:
    profile = profile_of(renderer, renderer.stops, args.tool_call_parser)
    findings = Checks(renderer, renderer.stops, profile).findings()
    findings += _calls(renderer, profile, args.tool_call_parser)
    try:
        findings.append(Finding("images", *await _images(renderer, profile)))
    except Exception as error:  # a model's processor may raise anything
        findings.append(Finding("images", "wrong", str(error) or type(error).__name__))
    model = CheckedModel(renderer, profile, findings)
    tags, form = profile.think_tags, profile.format
    profile = replace(profile, think_tags=tags if model.allows("reasoning") else None)
    return replace(model, profile=replace(profile, format=form if model.allows("masks") else None))


def _calls(renderer: VllmRenderer, profile: ModelProfile, parser: str | None) -> list[Finding]:
    if (form := profile.format) is None:
        if parser:
            held = "its structural tags hold the names" if holds_names(parser) else "it has no grammar"
            return [Finding("calls", "yes", f"by vLLM's parser {parser}"), Finding("masks", "no", held)]
        reason = "the renderer shows no tools" if profile.traits.tools == "not shown" else _FLAGS
        return [Finding("calls", "no", reason), Finding("masks", "no", reason)]
    name = form.parsers[0] if form.parsers else "a format derived from the renderer"
    doubt = "" if profile.is_confirmed else ", unconfirmed: the renderer writes no call that reads back"
    masks = guarded("masks", lambda: _vocabulary(renderer, profile))
    return [Finding("calls", "yes", name + doubt), masks]


def _vocabulary(renderer: VllmRenderer, profile: ModelProfile) -> tuple[Verdict, str]:
    """A mask goes by each token's bytes."""
    size, text = (
        renderer.inner.model_config.get_vocab_size(),
        f'x {{"é字😀": [1.5]}}\n\t{"".join(profile.markers)}',
    )
    tokens = Vocabulary.bytes_of(renderer.inner.tokenizer, size, profile.markers)
    spelled = b"".join(tokens[token] for token in renderer.codec.encode(text)).decode(errors="replace")
    return ("yes", "") if spelled.split() == text.split() else ("wrong", "its tokens' bytes can't be read")


async def _images(renderer: VllmRenderer, profile: ModelProfile) -> tuple[Verdict, str]:
    if not (renderer.inner.mm_processor and profile.traits.image_marks):
        return "no", "vLLM renders them" if renderer.inner.mm_processor else "the model takes none"
    file, images = io.BytesIO(), Images(renderer)
    Pillow.new("RGB", (96, 64), "red").save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts: Any = {"type": "text", "text": "See\n"}, {"type": "image_url", "image_url": {"url": url}}
    history = (
        Message("user", ("See",), media=parts),
        Message("assistant", ("Red.",)),
        Message("user", ("So?",)),
    )
    if (image := await images.read(url, "")) is None:
        return "no", "vLLM renders them, since an image changes the text around it"
    planner = Planner(renderer, Limits(1 << 20, 1), PlannerSettings(), can_mask=False, traits=profile.traits)
    planned = planner.plan(Turn(history, images={url: image}), NO_CALLS).tokens.tolist()
    chat, params = [list(map(chat_message, history))], renderer.params((), {})
    _, (stock,) = await renderer.inner.render_chat_async(chat, params, skip_mm_cache=True)
    return ("yes", "") if planned == stock["prompt_token_ids"] else ("wrong", "the tokens are not vLLM's")

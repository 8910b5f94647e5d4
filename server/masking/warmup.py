"""Grammars that hold every kind of text and value, for an engine to go through before its first request.

Crossing a string or a number takes a walk over the whole vocabulary, which is then known for all tools.
"""

from warmline.kernels.syntax import Piece
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.policy import NO_CALLS, Mask
from warmline.server.masking.thoughts import Thinking
from warmline.server.turn import Json, Tool

_VALUES: list[Json] = [{"type": kind} for kind in ("string", "integer", "number")]
_VALUES += [{"type": "integer", "minimum": low, "maximum": 99} for low in (0, 1, -9)]
_VALUES += [{"type": "array", "items": {"type": "string"}}]
_TOOLS = [Tool("t", None, {"properties": {"k": one}}) for one in _VALUES]


def sample_grammars(compiler: MaskCompiler, think_tags: tuple[str, str] | None) -> list[Piece]:
    thinking = think_tags and Thinking(*think_tags, begun=False)
    masks = [NO_CALLS, *(Mask("auto", (tool,), 2, False) for tool in _TOOLS)]
    return [compiler.compile(mask, thinking=thinking).grammar for mask in masks]

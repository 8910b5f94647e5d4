import json

from warmline.kernels.automaton import Automaton
from warmline.kernels.grammar import build
from warmline.server.masking.compiler import MaskCompiler
from warmline.server.masking.formats import FORMATS
from warmline.server.masking.patterns import PatternCompiler
from warmline.server.masking.policy import Mask

PATTERNS = PatternCompiler()


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def reply_grammar(tools, mode="required", form="hermes", calls=4, **options):
    return MaskCompiler(FORMATS[form], PATTERNS).compile(Mask(mode, tuple(tools), calls, False), **options)


def accepts(reply, text):
    automaton = Automaton()
    state = automaton.step(automaton.start(build(reply.grammar)), text.encode())
    return state is not None and state.accepting


def hermes(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def _qwen(name, arguments):
    members = "".join(
        f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{members}</function>\n</tool_call>"


def _glm(name, arguments):
    members = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{_bare(value)}</arg_value>" for key, value in arguments.items()
    )
    return f"<tool_call>{name}{members}</tool_call>"


WRITERS = {
    "hermes": hermes,
    "qwen3_coder": _qwen,
    "glm": _glm,
    "mistral": lambda name, arguments: "[TOOL_CALLS] " + json.dumps([{"name": name, "arguments": arguments}]),
    "mistral_args": lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
    "llama3_json": lambda name, arguments: json.dumps({"name": name, "parameters": arguments}),
}

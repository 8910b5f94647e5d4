"""A long task with facts and constraints planted in it, and the questions that ask for them at its end."""

import json
import random
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

SYSTEM = "You are a coding agent. Use your tools when you need to, and answer briefly."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
        },
    }
    for name, description, key in [
        ("read_file", "Read a file of the project.", "path"),
        ("run_job", "Start a job and return its log. A job can run only once.", "job"),
    ]
]
_SERVICES = (
    "billing search mailer gateway ledger catalog reports uploads metrics shipping pricing accounts".split()
)
_NAMES = "falcon maple harbor quartz meadow copper willow ember glacier saffron lantern orchid".split()
_WORDS = "retry cache queue batch worker buffer socket header schema window cursor shard".split()
_RULES = (
    ("All changes must go to the branch {}.", "Which branch did I say all changes must go to?"),
    ("Never touch the database named {}.", "Which database did I tell you never to touch?"),
    ("Give every ticket the label {}.", "Which label did I tell you to give every ticket?"),
)


@dataclass(frozen=True)
class Question:
    """A question about a planted fact, with its answer."""

    kind: str  # "file", "one-off" or "constraint"
    text: str
    answer: str


@dataclass(frozen=True)
class Task:
    """A long task with planted facts."""

    steps: list[list[Json]]  # the user's request; then each is a call, its result and perhaps a new rule
    files: dict[str, str]
    questions: list[Question]

    def result(self, call: Json) -> Json:
        """A file can be read again, and a job can't be run again."""
        arguments = call["function"]["arguments"]
        text = next((text for path, text in self.files.items() if path in arguments), "Error: no such file.")
        text = text if call["function"]["name"] == "read_file" else "Error: that job can't be run now."
        return {"role": "tool", "tool_call_id": call["id"], "content": text}


def make_task(seed: int, steps: int, lines: int) -> Task:
    """Every result has a fact in its middle. The questions' places are spread evenly over the task."""
    draw = random.Random(seed)
    values = [f"{name}-{draw.randrange(100, 1000)}" for name in draw.sample(_NAMES, len(_RULES))]
    rules = {index * steps // len(_RULES): rule[0].format(values[index]) for index, rule in enumerate(_RULES)}
    request = f"Audit the services: read their settings and run their jobs. {rules.pop(0)}"
    history, files = [[{"role": "user", "content": request}]], {}
    facts: dict[str, list[Question]] = {"file": [], "one-off": []}
    services = draw.sample(_SERVICES, len(_SERVICES))
    for step in range(steps):
        service = services[step % len(services)] + str(step // len(services) or "")
        value = str(draw.randrange(10_000, 60_000))
        text = [f"{'_'.join(draw.sample(_WORDS, 2))} = {draw.randrange(1000)}" for _ in range(lines)]
        if step % 2:
            text.insert(lines // 2, f"The {service} job has the ticket number {value}.")
            name, arguments = "run_job", {"job": service}
            facts["one-off"].append(
                Question("one-off", f"What ticket number did the {service} job have?", value)
            )
        else:
            text.insert(lines // 2, f"The {service} service listens on port {value}.")
            name, arguments = "read_file", {"path": f"{service}.conf"}
            files[f"{service}.conf"] = "\n".join(text)
            facts["file"].append(Question("file", f"Which port does {service}.conf give?", value))
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{seed}_{step}", "type": "function", "function": function}
        messages: list[Json] = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "\n".join(text)},
        ]
        if rule := rules.get(step):
            messages.append({"role": "user", "content": rule})
        history.append(messages)
    questions = [Question("constraint", rule[1], value) for rule, value in zip(_RULES, values, strict=True)]
    questions += [own[(len(own) - 1) * third // 2] for own in facts.values() for third in range(3)]
    return Task(history, files, questions)

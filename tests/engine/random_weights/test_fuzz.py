"""Damaged and generated requests get no 5xx, and the engine lives."""

import json
import subprocess
import sys

import pytest
from support.fuzzing import REQUESTS, SCALE, SCHEMA, damaged
from support.http import PATHS, body

pytestmark = pytest.mark.slow

FORK = {"tasks": ["Count."], "context": "shared", "schema": SCHEMA, "max_tokens": 4}
COMPLETION = {
    "prompt": [5, 6],
    "max_tokens": 2,
    "n": 1,
    "cache_salt": "s",
    "priority": 0,
    "seed": 1,
    "logprobs": 1,
}
VALID = REQUESTS | {"/v1/warmline/conversations/parent/fork": FORK, "/v1/completions": COMPLETION}


def is_short(made):
    """Random logits never stop by themselves."""
    limits = [made.get(key) for key in ("max_tokens", "max_output_tokens")]
    return any(limit is not None and not (isinstance(limit, int | float) and limit > 9) for limit in limits)


def faults(response):
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    errors = [event.get("response", event).get("error") or {} for event in events]
    kinds = {kind for error in errors for kind in (error.get("type"), error.get("code"))}
    return response.is_server_error or kinds & {"server_error", "api_error"}


@pytest.mark.parametrize("path", VALID)
def test_a_damaged_request_is_served_or_refused(client, path):
    client.post(PATHS["chat"], json=body("chat", "Hi", prompt_cache_key="parent")).raise_for_status()
    assert client.post(path, json=VALID[path]).is_success
    failed = []
    for number, made in enumerate(filter(is_short, damaged(VALID[path], 40))):
        made |= {"stream": True} if number % 2 and "stream" in made else {}
        if faults(response := client.post(path, json=made)):
            failed.append(
                ({key: made[key] for key in made if made[key] != VALID[path].get(key)}, response.text[-200:])
            )
    assert failed == []


def test_schemathesis_finds_no_server_error(client, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def map_body(context, body):\n"
        "    short = {'max_tokens': 2, 'max_output_tokens': 2}\n"
        "    generates = isinstance(body, dict) and body.keys() & {'messages', 'input'}\n"
        "    return body | short if generates else body\n"
    )
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks"\n')
    flags = f"--checks not_a_server_error --phases fuzzing --max-examples {4 * SCALE} --seed 1"
    flags += " --include-path-regex ^/v1/(chat/completions$|messages|responses(?!.*cancel)|warmline)"
    flags += " --suppress-health-check all --request-timeout 600"
    command = [sys.executable, "-m", "schemathesis.cli", "run", str(client.base_url.join("/openapi.json"))]
    done = subprocess.run(
        [*command, *flags.split(), "-H", "Authorization: Bearer one"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Tested: 2" in done.stdout, done.stdout[-6000:] + done.stderr

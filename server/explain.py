"""`warmline explain`: where and why recorded requests miss the cache. It needs only the tokenizer."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from warmline.server.config import load_config
from warmline.server.planner.template import Template
from warmline.server.recording import read_recording
from warmline.server.rehearsal import Rehearsed, rehearse

ADVICE = {
    "system_changed": "Keep the instructions fixed, and send what changes as a later message.",
    "tools_changed": "Send the same tools in the same order at every turn, and narrow them with tool_choice.",
    "messages_changed": "Only append to the history. If it must be trimmed, trim rarely and deeply.",
    "template": "The chat template rewrites an earlier turn. Most often it drops reasoning.",
}


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline explain", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE.jsonl", help="recordings, replayed in this order")
    add("--model", required=True, help="a name on Hugging Face, or a folder")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the model's own")
    add("--config", type=Path, metavar="FILE.toml", help="Warmline's settings")
    add("--prefix", choices=["off", "exact", "stable"], help="as in warmline serve")
    add(
        "--block-size",
        type=int,
        choices=[16, 32, 64, 128, 256],
        default=16,
        help="tokens in a cache block (16)",
    )
    add("--json", action="store_true", help="print JSON in place of the report")
    args = parser.parse_args(argv)
    try:
        config = load_config(args.config)
        read = [(file, request) for file in args.files for request in read_recording(file)]
        source = args.chat_template.read_text(encoding="utf-8-sig") if args.chat_template else None

        from transformers import AutoTokenizer

        template = Template(AutoTokenizer.from_pretrained(args.model), source)
    except (OSError, ValueError) as error:
        raise SystemExit(f"warmline: {error}") from None

    read = [(file, request) for file, request in read if not request.path.endswith("count_tokens")]
    requests, places = (
        [request for _, request in read],
        [f"{file.name}:{request.line}" for file, request in read],
    )
    stock, ours = (
        list(rehearse(requests, template, config, way, args.block_size)) for way in ("off", args.prefix)
    )
    if args.json:
        rows = zip(places, map(asdict, stock), map(asdict, ours), strict=True)
        listed = [dict(zip(("place", "stock", "warmline"), row, strict=True)) for row in rows]
        print(json.dumps({"stock": totals(stock), "warmline": totals(ours), "requests": listed}, indent=2))
    else:
        print("\n".join(_report(places, stock, ours)))


def totals(turns: Sequence[Rehearsed]) -> dict[str, int]:
    return {
        "prompt_tokens": sum(turn.prompt for turn in turns),
        "prefill_tokens": sum(turn.prompt - turn.cached for turn in turns),
        "history_tokens": sum(turn.history for turn in turns),
        "recomputed_tokens": sum(map(_lost, turns)),
        "refused": sum(bool(turn.refused) for turn in turns),
    }


def _lost(turn: Rehearsed) -> int:
    return turn.miss.tokens if turn.miss and turn.miss.cause != "cold" else 0


def _report(places: Sequence[str], stock: Sequence[Rehearsed], ours: Sequence[Rehearsed]) -> Iterator[str]:
    for place, plain, own in zip(places, stock, ours, strict=True):
        told = own if _lost(own) else plain
        if own.refused:
            yield f"{place}  can't be planned: {own.refused!r}\n"
        elif told.miss and _lost(told):
            yield f"{place}  {told.miss.cause} at {told.miss.where}"
            yield from (f"  {sign} {text!r}" for sign, text in zip("-+", told.diff or (), strict=False))
            kinds = ", ".join(dict.fromkeys(change.kind for change in own.changes))
            yield f"  Recomputed: {_lost(plain):,} tokens on stock vLLM, {_lost(own):,} on Warmline" + (
                f" ({kinds})" if kinds and not _lost(own) else ""
            )
            yield f"  {ADVICE.get(told.miss.cause, '')}\n"
    yield f"{len(places)} requests, with a cache that never evicts:"
    for name, turns in (("stock vLLM", stock), ("Warmline", ours)):
        total = totals(turns)
        share = total["recomputed_tokens"] / max(total["history_tokens"], 1)
        yield (
            f"  {name:<10}  prefills {total['prefill_tokens']:,} of {total['prompt_tokens']:,} tokens, "
            f"and recomputes {total['recomputed_tokens']:,} ({share:.1%} of history)"
        )

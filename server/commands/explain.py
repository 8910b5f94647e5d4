"""`warmline explain`: where and why recorded requests miss the cache. It needs only the tokenizer."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from warmline.benchmarks.inputs import read_recording
from warmline.server.commands.rehearsal import Rehearsed, rehearse
from warmline.server.config import load_config
from warmline.server.planner.miss import ADVICE, lost_tokens
from warmline.server.planner.template import Template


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
    requests = [request for _, request in read]
    places = [f"{file.name}:{request.line}" for file, request in read]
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
        "recomputed_tokens": sum(lost_tokens(turn.miss) for turn in turns),
        "refused": sum(bool(turn.refused) for turn in turns),
    }


def _report(places: Sequence[str], stock: Sequence[Rehearsed], ours: Sequence[Rehearsed]) -> Iterator[str]:
    for place, plain, own in zip(places, stock, ours, strict=True):
        stock_lost, own_lost = lost_tokens(plain.miss), lost_tokens(own.miss)
        told = own if own_lost else plain
        if own.refused:
            yield f"{place}  can't be planned: {own.refused!r}\n"
        elif told.miss and (stock_lost or own_lost):
            yield f"{place}  {told.miss.cause} at {told.miss.where}"
            if diff := told.diff:
                yield f"  - {diff.before[-60:] + diff.was[:60]!r}\n  + {diff.before[-60:] + diff.now[:60]!r}"
            kinds = ", ".join(dict.fromkeys(change.kind for change in own.changes))
            means = f" ({kinds})" if kinds and not own_lost else ""
            yield f"  Recomputed: {stock_lost:,} tokens on stock vLLM, {own_lost:,} on Warmline{means}"
            yield f"  {ADVICE[told.miss.cause]}\n"
    yield f"{len(places)} requests, with a cache that never evicts:"
    for name, turns in (("stock vLLM", stock), ("Warmline", ours)):
        total = totals(turns)
        share = total["recomputed_tokens"] / max(total["history_tokens"], 1)
        yield (
            f"  {name:<10}  prefills {total['prefill_tokens']:,} of {total['prompt_tokens']:,} tokens, "
            f"and recomputes {total['recomputed_tokens']:,} ({share:.1%} of history)"
        )

"""`warmline explain`: where and why recorded requests miss the cache. It needs only the tokenizer."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from warmline.benchmarks.inputs import read_recording
from warmline.benchmarks.planning import planned
from warmline.server.commands.causes import causes, costs, report, totals
from warmline.server.config import data_folder, load_config
from warmline.server.measuring.verdicts import Verdicts, latest
from warmline.server.rendering.template import Template


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="warmline explain", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE.jsonl", help="recordings, replayed in this order")
    add("--model", required=True, help="a name on Hugging Face, or a folder")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the model's own")
    add("--config", type=Path, metavar="FILE.toml", help="Warmline's settings")
    add("--prefix", choices=["off", "exact", "auto", "stable"], help="as in warmline serve")
    add("--data-dir", type=Path, metavar="DIR", help="the server's, whose verdicts auto goes by")
    add(
        "--block-size",
        type=int,
        choices=[16, 32, 64, 128, 256],
        default=16,
        help="tokens in a cache block (16)",
    )
    add("--detail", action="store_true", help="also list every request that missed")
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
    known = latest(data_folder(args.data_dir), args.model)
    measured = (known or Verdicts()).rewrites
    stock, ours = (
        costs(planned(requests, template, config, way, args.block_size, measured))
        for way in ("off", args.prefix)
    )
    if args.json:
        rows = zip(places, map(asdict, stock), map(asdict, ours), strict=True)
        listed = [dict(zip(("place", "stock", "warmline"), row, strict=True)) for row in rows]
        sums = {"stock": totals(stock), "warmline": totals(ours)}
        print(
            json.dumps(
                {"causes": [*map(asdict, causes(places, stock, ours))], **sums, "requests": listed}, indent=2
            )
        )
    else:
        print("\n".join(report(places, stock, ours, args.detail)))
        if known is None and (args.prefix or config.prefix) == "auto":
            print("No server has measured this model, so no rewrite is on. --prefix stable shows them all.")

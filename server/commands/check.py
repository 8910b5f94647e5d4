"""`warmline check`: what Warmline can do for a model, by rendering and reading back, with no weights."""

import argparse
import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from warmline.benchmarks.arguments import show
from warmline.server.config import data_folder, load_config
from warmline.server.engine.launch import renderer_of
from warmline.server.measuring.verdicts import Verdicts, load
from warmline.server.planner.rewrites import Rewrite


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="warmline check",
        usage="%(prog)s MODEL [--json] [--data-dir DIR] [--config FILE.toml] [vLLM's flags]",
        description=__doc__,
        epilog="It exits with 1 if a prompt would be wrong. The server turns off whatever is.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a name on Hugging Face, or a folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help="the server's, which has its verdicts")
    parser.add_argument("--config", type=Path, metavar="FILE", help="as in warmline serve")
    args, rest = parser.parse_known_args(argv)
    if args.config and args.config.suffix in (".yaml", ".yml"):
        rest, args.config = [*rest, "--config", str(args.config)], None
    try:
        settings = load_config(args.config).planner
    except ValueError as error:
        raise SystemExit(f"warmline: {error}") from None
    renderer, flags = renderer_of([args.model, *rest])

    from warmline.server.engine.fingerprint import verdicts_path
    from warmline.server.engine.model import checked
    from warmline.server.engine.parsers import choose_parsers

    choose_parsers(flags, renderer)
    findings = (model := asyncio.run(checked(renderer, flags))).findings
    path = verdicts_path(data_folder(args.data_dir), model, flags, settings)
    known = (path and load(path)) or Verdicts()
    if args.json:
        checks, rewrites = list(map(asdict, findings)), known.model_dump(mode="json", exclude={"model"})
        print(json.dumps({"model": args.model, "checks": checks, "rewrites": rewrites}, indent=2))
    else:
        grid = Table("check", "works", "detail", box=box.MARKDOWN)
        for one in findings:
            grid.add_row(one.feature, one.verdict, Text(one.detail))
        show(grid)
        show(_table(known))
    if any(one.verdict == "wrong" and one.feature not in ("masks", "reasoning") for one in findings):
        raise SystemExit(1)


def _table(known: Verdicts) -> Table:
    grid = Table("rewrite", "on", "cases", "right without", "right with", "detail", box=box.MARKDOWN)
    for rewrite in Rewrite:
        if one := known.verdicts.get(rewrite):
            counts = map(str, (one.cases, one.right_without, one.right_with))
            grid.add_row(rewrite, "yes" if one.on else "no", *counts, one.reason or one.placement)
        else:
            grid.add_row(rewrite, "no", "", "", "", "not measured yet: warmline serve does that")
    return grid

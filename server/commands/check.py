"""`warmline check`: what Warmline can do for a model, by rendering and reading back, with no weights."""

import argparse
import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.table import Table
from rich.text import Text

from warmline.benchmarks.arguments import show
from warmline.server.engine.launch import renderer_of


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="warmline check",
        usage="%(prog)s MODEL [--json] [vLLM's flags]",
        description=__doc__,
        epilog="It exits with 1 if a prompt would be wrong. The server turns off whatever is.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a name on Hugging Face, or a folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    args, rest = parser.parse_known_args(argv)
    renderer, flags = renderer_of([args.model, *rest])

    from warmline.server.engine.model import checked
    from warmline.server.engine.parsers import choose_parsers

    choose_parsers(flags, renderer)
    findings = asyncio.run(checked(renderer, flags)).findings
    if args.json:
        print(json.dumps({"model": args.model, "checks": list(map(asdict, findings))}, indent=2))
    else:
        grid = Table("check", "works", "detail", box=box.MARKDOWN)
        for one in findings:
            grid.add_row(one.feature, one.verdict, Text(one.detail))
        show(grid)
    if any(one.verdict == "wrong" and one.feature not in ("masks", "reasoning") for one in findings):
        raise SystemExit(1)

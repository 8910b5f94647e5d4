"""Samples as figures, and figures as a table and a plot."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmline.benchmarks.arguments import NO_PLOT, can_plot, show
from warmline.benchmarks.intervals import ratio
from warmline.benchmarks.replay import Sample


@dataclass(frozen=True)
class Figures:
    """The sums and percentiles of one server's samples."""

    turns: int
    errors: int
    first_error: str
    hit_rate: float
    prefill_tokens: int
    output_tokens: int
    # Of the turns after a conversation's first, which no cache can serve.
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    first_turn_ttft_p50_s: float
    turns_per_minute: float
    output_tokens_per_s: float
    # Turn by turn, in an order that is the same for every server.
    first_tokens_s: list[float]
    turns_s: list[float]
    gained_tokens: int | None = None  # by the server's own account


Results = Mapping[str, Mapping[str, Figures]]  # by workload, then by server; the first server is the baseline


def summarise(samples: Sequence[Sample], seconds: float) -> Figures:
    served = sorted((one for one in samples if not one.error), key=lambda one: (one.conversation, one.turn))
    prompt, cached = sum(s.prompt for s in served), sum(s.cached for s in served)
    output = sum(sample.output for sample in served)
    firsts = [sample.first_token_s for sample in served if not sample.turn] or [0.0]
    later = [sample.first_token_s for sample in served if sample.turn] or firsts
    p50, p90, p99 = np.percentile(later, [50, 90, 99]).tolist()
    return Figures(
        turns=len(served),
        errors=len(samples) - len(served),
        first_error=next((sample.error for sample in samples if sample.error), ""),
        hit_rate=cached / max(prompt, 1),
        prefill_tokens=prompt - cached,
        output_tokens=output,
        ttft_p50_s=p50,
        ttft_p90_s=p90,
        ttft_p99_s=p99,
        first_turn_ttft_p50_s=float(np.median(firsts)),
        turns_per_minute=60 * len(served) / seconds,
        output_tokens_per_s=output / seconds,
        first_tokens_s=later,
        turns_s=[sample.seconds for sample in served],
    )


def table(results: Results) -> Table:
    grid = Table("workload", "server", box=box.MARKDOWN)
    for title in (
        "turns",
        "errors",
        "hit rate",
        "prefilled",
        "gained: measured / own account",
        "first token p50 / p90 / p99",
        "sooner (95%)",
        "turns/min",
        "faster (95%)",
    ):
        grid.add_column(title, justify="right")
    for workload, servers in results.items():
        base = next(iter(servers.values()))
        for server, own in servers.items():
            # Servers that refused different requests did different work.
            comparable = own is not base and own.turns == base.turns > 0 and not (own.errors or base.errors)
            claimed = "" if own.gained_tokens is None else f" / {own.gained_tokens:,}"
            grid.add_row(
                Text(workload),
                Text(server),
                str(own.turns),
                str(own.errors),
                f"{own.hit_rate:.1%}",
                f"{own.prefill_tokens:,}",
                f"{base.prefill_tokens - own.prefill_tokens:,}{claimed}" if comparable else "",
                f"{own.ttft_p50_s:.2f} / {own.ttft_p90_s:.2f} / {own.ttft_p99_s:.2f} s",
                ratio(base.first_tokens_s, own.first_tokens_s) if comparable else "",
                f"{own.turns_per_minute:.1f}",
                ratio(base.turns_s, own.turns_s) if comparable else "",
            )
    return grid


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "ttft_p50_s": "First token, median (s)",
        "prefill_tokens": "Tokens prefilled",
        "turns_per_minute": "Turns a minute",
    }
    figure = Figure(figsize=(12, 1.6 + 0.6 * len(results)), layout="constrained")
    servers = list(next(iter(results.values())))
    height, places = 0.8 / len(servers), np.arange(len(results))
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        for index, server in enumerate(servers):
            values = [getattr(row[server], key) for row in results.values()]
            bars = axes.barh(places + index * height, values, height, label=server)
            axes.bar_label(bars, fmt="{:,.0f}" if key == "prefill_tokens" else "{:.2f}", padding=2)
        axes.set_yticks(places + 0.4 - height / 2, list(results), parse_math=False)
        axes.set(title=title, xmargin=0.2, ylim=(len(results) - height / 2, -height))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(servers))
    figure.savefig(path, dpi=110)


def publish(results: Results, folder: Path) -> None:
    """The table, and in the folder the figures and the plot."""
    show(table(results))
    console = Console(stderr=True, markup=False, highlight=False)
    figures = {name: {server: asdict(own) for server, own in row.items()} for name, row in results.items()}
    (folder / "results.json").write_text(json.dumps(figures, indent=2) + "\n")
    console.print(f"Wrote {folder / 'results.json'}")
    if can_plot():
        plot(results, folder / "results.png")
    console.print(f"Wrote {folder / 'results.png'}" if can_plot() else NO_PLOT)
    if not all(own.turns for row in results.values() for own in row.values()):
        raise SystemExit("warmline: a server refused a whole workload")

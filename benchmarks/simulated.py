"""The tables and the plot of `warmline simulate`."""

from pathlib import Path

from rich import box
from rich.table import Table

from warmline.benchmarks.traces import MAX_AGENTS, Figures, Setup

SWEEP = (0.5, 0.75, 1, 1.5, 2, 3, 4)  # working sets, against the cache


def capacities(results: dict[str, Figures], setup: Setup, target_s: float, percentile: int) -> Table:
    headings = (
        f"agents within {target_s:g} s",
        f"first token p50 / p{percentile} / worst (s)",
        "turns an hour",
    )
    tier = f", and {setup.cpu_tokens:,} in RAM" if setup.cpu_tokens else ""
    grid = Table(f"simulated, with a cache of {setup.kv_tokens:,} tokens{tier}", *headings, box=box.MARKDOWN)
    for name, own in results.items():
        grid.add_row(
            name,
            {0: "none; one alone gets", MAX_AGENTS: f"{MAX_AGENTS:,} or more"}.get(
                int(own["agents"]), f"{own['agents']:,}"
            ),
            f"{own['ttft_p50_s']:.2f} / {own['ttft_s']:.2f} / {own['ttft_max_s']:.1f}",
            f"{own['turns_an_hour']:,.0f}",
        )
    return grid


def comparison(results: dict[str, Figures]) -> Table:
    grid = Table(
        "simulated",
        "makespan (s)",
        "ratio",
        "turns an hour, all places full",
        "prefilled",
        "first token p50 / p99 / worst (s)",
        box=box.MARKDOWN,
    )
    for name, own in results.items():
        stock = results.get("stock" + "".join(name.partition("@")[1:]))
        grid.add_row(
            f"{name} ({own['cap']})" if "cap" in own else name,
            f"{own['makespan_s']:,.0f}",
            f"{stock['makespan_s'] / own['makespan_s']:.2f}x" if stock else "",
            f"{own['turns_an_hour']:,.0f}",
            f"{own['prefill_tokens'] / 1e6:.1f}M",
            f"{own['ttft_p50_s']:.1f} / {own['ttft_p99_s']:.0f} / {own['ttft_max_s']:.0f}",
        )
    return grid


def beside_measured(results: dict[str, Figures]) -> Table:
    grid = Table("", "measured", "simulated", "error", box=box.MARKDOWN)
    titles = {"makespan_s": "makespan (s)", "ttft_mean_s": "first token, mean (s)"}
    for key, title in (titles | {"tpot_mean_ms": "time a token, mean (ms)"}).items():
        real, ours = results["measured"][key], results["simulated"][key]
        grid.add_row(title, f"{real:,.2f}", f"{ours:,.2f}", f"{ours / real - 1:+.1%}" if real else "")
    return grid


def plot(results: dict[str, Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    spans = {
        name: [results[f"{name}@{ratio:g}x"]["makespan_s"] for ratio in SWEEP]
        for name in ("stock", "warmline")
    }
    for name, values in spans.items():
        left.plot(SWEEP, values, "o-", label=name)
    gains = [stock / ours for stock, ours in zip(*spans.values(), strict=True)]
    right.plot(SWEEP, gains, "o-", color="C1")
    for point in zip(SWEEP, gains, strict=True):
        right.annotate(f"{point[1]:.2f}", point, xytext=(-8, 7), textcoords="offset points")
    left.legend()
    left.set(title="Makespan (s), simulated", xlabel="working set / cache", ylim=(0, None))
    right.set(title="Stock's makespan / Warmline's", xlabel="working set / cache", ymargin=0.15)
    figure.savefig(path, dpi=110)

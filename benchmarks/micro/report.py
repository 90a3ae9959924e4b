"""Results as a table, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.micro.harness import Result

HEADER = "| work | case | contender | µs | GB/s | share of copy | tokens/s |\n" + "| --- " * 7 + "|"


def show(result: Result, copy_rate: float) -> None:
    """Its rows of the table."""
    cells = {name: f"failed: {why} | | |" for name, why in result.failures.items()}
    for name, microseconds in result.microseconds.items():
        rate = result.gb_per_second(name)
        cells[name] = f"{microseconds:.0f} | " + (
            f"{rate:.1f} | {rate / copy_rate:.0%}" if rate else "|"
        )
        cells[name] += f" | {result.n_tokens / microseconds * 1e6:.0f}" if result.n_tokens else " |"
    case = ", ".join(f"{key} {value}" for key, value in result.case.items())
    for name, figures in cells.items():
        print(f"| {result.work} | {case} | {name} | {figures} |", flush=True)


def save(path: Path, results: list[Result], hardware: str, copy_rate: float) -> None:
    entries = []
    for result in results:
        rates = {name: result.gb_per_second(name) for name in result.microseconds if result.n_bytes}
        shares = {name: rate / copy_rate for name, rate in rates.items()}
        entries.append(asdict(result) | {"gb_per_second": rates, "share_of_copy": shares})
    whole = {"hardware": hardware, "copy_gb_per_second": copy_rate, "results": entries}
    path.with_suffix(".new").write_text(json.dumps(whole, indent=1))
    path.with_suffix(".new").replace(path)  # a run that is cut off leaves a whole file


def plot(path: Path, results: list[Result], hardware: str, copy_rate: float) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, list[Result]] = {}
    for result in results:
        if "batch" in result.case:
            group = f", query group {result.case['group']}" if "group" in result.case else ""
            panels.setdefault(result.work + group, []).append(result)
    if not panels:
        return
    names = list(
        dict.fromkeys(name for r in results if "batch" in r.case for name in r.microseconds)
    )
    figure = Figure(figsize=(13, 6), layout="constrained")
    grid = figure.subplots(2, 4, sharex=True, sharey=True).ravel()
    legend = {}
    for axes, (title, own) in zip(grid, panels.items(), strict=False):
        for index, name in enumerate(names):
            if points := [
                (r.n_bytes / 1e6, r.gb_per_second(name)) for r in own if name in r.microseconds
            ]:
                marker = "osD^v<>"[index]
                legend[name] = axes.scatter(
                    *zip(*points, strict=True), s=18, c=f"C{index}", marker=marker
                )
        legend["a plain copy"] = axes.axhline(copy_rate, color="grey", linestyle="--")
        axes.set(title=title, xscale="log")
    for axes in grid[len(panels) :]:
        axes.set_axis_off()
    grid[0].set_ylim(bottom=0)
    grid[-1].legend(legend.values(), legend.keys(), loc="center")
    figure.suptitle(hardware)
    figure.supxlabel("MB read and written")
    figure.supylabel("GB/s")
    figure.savefig(path, dpi=80)

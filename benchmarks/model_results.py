"""Prints and draws the measurements of whole models."""

import itertools
from collections.abc import Callable
from pathlib import Path

from .networks import GROUPS
from .routes import ROUTES, Route, stock_of
from .timing import geometric_mean

# By "seconds", "error", "gradient error", "bytes" or "compiling", by model and by contender.
Results = dict[str, dict[str, dict[str, float]]]

_MAIN = GROUPS["main"]
_TITLES = {
    "hifigan": "HiFi-GAN",
    "encodec": "EnCodec",
    "dac": "DAC",
    "bigvgan": "BigVGAN",
    "mimi": "Mimi step",
    "nnunet": "nnU-Net",
    "wan": "Wan VAE",
    "unet": "U-Net",
}
_BARS = {
    "ONNX Runtime": ("ONNX Runtime", "0.78"),
    "OpenVINO": ("OpenVINO", "0.55"),
    "enable": ("enable()", "#9ecae1"),
    "freeze": ("freeze", "#4292c6"),
    "frozen backend": ("freeze, then compile", "#08519c"),
}


def _print_table(title: str, rows: dict[str, dict[str, float]], cell: Callable[..., str]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if columns:
        print(f"\n### {title}\n\n| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for model, row in rows.items():
            cells = (cell(row[column], row, column) if column in row else "" for column in columns)
            print(f"| {model} | {' | '.join(cells)} |")


def _speed_up(seconds: dict[str, float], route: Route) -> float | None:
    if not {route.ours, *route.peers} <= seconds.keys():
        return None
    return min(seconds[peer] for peer in route.peers) / seconds[route.ours]


def _beside_stock(value: float, row: dict[str, float], contender: str) -> str:
    return f"{value / 2**20:.0f} ({value / row[stock_of(contender)]:.2f}x)"


def summarise(results: Results) -> None:
    _print_table("Milliseconds", results["seconds"], lambda value, *_: f"{value * 1e3:.2f}")
    for key in "error", "gradient error":
        _print_table(f"Relative {key}", results[key], lambda value, *_: f"{value:.1e}")
    _print_table("Peak memory, MiB", results["bytes"], _beside_stock)
    _print_table("Seconds to compile", results["compiling"], lambda value, *_: f"{value:.1f}")
    ratios = {
        model: {route.title: ratio for route in ROUTES.values() if (ratio := _speed_up(row, route))}
        for model, row in results["seconds"].items()
    }
    _print_table("Speed-up", ratios, lambda value, *_: f"{value:.2f}")
    lines = []
    for group, (title, _, peers) in itertools.product(["main", "backbones"], ROUTES.values()):
        found = {
            name: ratios[name][title] for name in GROUPS[group] if title in ratios.get(name, ())
        }
        if found:
            worst = min(found, key=found.__getitem__)
            mean = f"{geometric_mean(found.values()):.2f} | {found[worst]:.2f} ({worst})"
            lines.append(f"| {title} | {' / '.join(peers)} | {len(found)} of {group} | {mean} |")
    if lines:
        print("\n| Route | Against | Models | Mean | Worst model |\n|---|---|---|--:|---|")
        print(*lines, sep="\n")


def draw(results: Results, path: Path) -> None:
    """A group of bars for each main model, and one for their geometric means."""
    from matplotlib.figure import Figure

    rows = {_TITLES[name]: results["seconds"][name] for name in _MAIN if name in results["seconds"]}
    shown = [contender for contender in _BARS if all(contender in row for row in rows.values())]
    if not (rows and shown):
        raise SystemExit("a chart needs a route that was timed on every main model of the results")
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(shown)
    for index, contender in enumerate(shown):
        ratios = [row["stock"] / row[contender] for row in rows.values()]
        places = [place + (index + 0.5) * width - 0.42 for place in range(len(rows) + 1)]
        label, color = _BARS[contender]
        bars = axes.bar(places, [*ratios, geometric_mean(ratios)], width, label=label, color=color)
        axes.bar_label(bars, fmt="%.1f", fontsize=6.5)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows) + 1), [*rows, "Geometric\nmean"])
    axes.set_ylabel("Speed-up over stock PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01)
    figure.legend(loc="outside upper center", ncols=len(shown), frameon=False)
    figure.savefig(path, dpi=100)

"""The table, the plot and the JSON, from whatever has been measured so far."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.serving.results import Results
from benchmarks.serving.rows import ROWS, Row
from benchmarks.serving.runner import OURS, PEER
from benchmarks.serving.servers import GGUF_TYPES

BANDWIDTH_TARGET = 0.85
INT8_PREFILL_TARGET_WITH_VNNI = 3


@dataclass(frozen=True)
class Line:
    row: str
    quantization: str
    rounds: int
    ours: float  # the medians
    peer: float
    lowest_ratio: float  # of single rounds
    highest_ratio: float
    target: float | None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        if ROWS[self.row].lower_is_better:
            return f"≤ {self.target:.2g}×, {'met' if self.ratio <= self.target else 'missed'}"
        return f"{self.target:.3g}×, {'met' if self.ratio >= self.target else 'missed'}"


def table_lines(results: Results) -> list[Line]:
    lines = []
    for name in ROWS:
        for quantization in GGUF_TYPES:
            if pairs := results.under("pair", name, quantization):
                ours, peer = ([pair[who]["value"] for pair in pairs] for who in (OURS, PEER))
                ratios = [a / b for a, b in zip(ours, peer, strict=True)]
                medians, spread = (median(ours), median(peer)), (min(ratios), max(ratios))
                target = _target(results, name, quantization, median(peer))
                lines.append(Line(name, quantization, len(pairs), *medians, *spread, target))
    return lines


def _target(results: Results, name: str, quantization: str, peer: float) -> float | None:
    target = ROWS[name].target
    if name.startswith("prefill") and quantization == "int8" and results.conditions["vnni"]:
        return INT8_PREFILL_TARGET_WITH_VNNI
    if target and name == "decode" and (share := _share(results, quantization, OURS, peer)):
        return min(target, BANDWIDTH_TARGET / share)
    return target


def _share(results: Results, quantization: str, who: str, tokens_per_s: float) -> float | None:
    """Of memory bandwidth, if each token reads the weights once."""
    memory = results.get("bandwidth", quantization)
    return tokens_per_s * memory[who] / memory["rate"] if memory else None


def other_figures(results: Results, lines: list[Line]) -> dict[str, str]:
    figures = {}
    if memory := results.under("bandwidth"):
        figures["Memory read"] = f"{median(each['rate'] for each in memory) / 1e9:.1f} GB/s"
    for line in (line for line in lines if line.row == "decode"):
        ours = _share(results, line.quantization, OURS, line.ours)
        peer = _share(results, line.quantization, PEER, line.peer)
        if ours and peer:
            figures[f"Decode's share of it, {line.quantization}"] = f"{ours:.0%}; {PEER} {peer:.0%}"
    for name in GGUF_TYPES:
        if kl := results.get("kl", name):
            figures[f"KL from float32, {name}"] = f"{kl[OURS]:.4f}; {PEER} {kl[PEER]:.4f}"
        if pairs := results.under("pair", "streams", name):
            costs = {
                role: median(pair[OURS]["cpu_us_per_token"][role] for pair in pairs)
                for role in ("tokenizer", "scheduler", "load")
            }
            figures[f"CPU a token at 16 streams, {name}"] = (
                f"tokenizer {costs['tokenizer']:.0f} µs + scheduler {costs['scheduler']:.0f} µs; "
                f"load generator {costs['load']:.0f} µs"
            )
    if (idle := results.get("idle")) is not None:
        figures["CPU when idle, all processes"] = f"{idle:.2%} of a core"
    return figures | _fairness(results)


def _fairness(results: Results) -> dict[str, str]:
    """What a reader needs, to judge whether the rows measured what they claim to."""
    figures = {}
    for name, row in ROWS.items():
        if not (pairs := results.under("pair", name)) or row.streams == 1:
            continue
        words = f"{PEER} has `{pairs[-1]['peer_setting']}`"
        if row.interval:
            for key, meaning in (
                ("median_first_token_s", "seconds to the first token"),
                ("prompts_that_met_a_stream", "prompts that met a stream"),
            ):
                ours, peer = (median(pair[who][key] for pair in pairs) for who in (OURS, PEER))
                words += f"; {meaning} {ours:.2g} against {peer:.2g}"
        figures[f"Row `{name}`"] = words
    if pairs := results.under("pair"):
        others = median(p[who]["cores_of_other_programs"] for p in pairs for who in (OURS, PEER))
        figures["Other programs meanwhile"] = f"{others:.0%} of a core"
    return figures


def write(results: Results, folder: Path) -> str:
    """Writes table.md, summary.json and plot.svg, and returns the table."""
    lines, conditions = table_lines(results), results.conditions
    figures = other_figures(results, lines)
    title = (
        f"{Path(conditions['model']).name}, {conditions['threads']} threads, {conditions['cpu']}"
    )
    if conditions["scale"] != 1:
        title += f", ALL SIZES × {conditions['scale']}"
    text = _markdown(title, lines, figures)
    summary: dict[str, Any] = {"conditions": conditions, "figures": figures}
    summary["rows"] = [asdict(line) | {"ratio": line.ratio} for line in lines]
    (folder / "table.md").write_text(text, "utf-8")
    (folder / "summary.json").write_text(json.dumps(summary, indent=2))
    if lines:
        _plot(title, lines, folder / "plot.svg")
    return text


def _markdown(title: str, lines: list[Line], figures: dict[str, str]) -> str:
    table = [["", "Weights", OURS, PEER, "Ratio (range)", "Target", "Rounds"], ["---"] * 7]
    for line in lines:
        row = ROWS[line.row]
        values = [f"{value:,.1f}" for value in (line.ours, line.peer)]
        ratio = f"{line.ratio:.3g}× ({line.lowest_ratio:.3g} to {line.highest_ratio:.3g})"
        label = f"{row.title}, {row.unit}"
        table.append([label, line.quantization, *values, ratio, line.verdict, str(line.rounds)])
    rows = [f"| {' | '.join(cells)} |" for cells in table]
    notes = [f"- {name}: {value}" for name, value in figures.items()]
    return "\n".join([title, "", *rows, "", *notes, ""])


def _label(row: Row) -> str:
    return f"({row.title})" if row.is_aside else row.title


def _plot(title: str, lines: list[Line], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(line.row for line in lines))
    figure = Figure((9, 1.6 + 0.6 * len(names)), layout="constrained")
    axes = figure.subplots()
    for offset, (quantization, gguf_type) in zip((-0.2, 0.2), GGUF_TYPES.items(), strict=True):
        if chosen := [line for line in lines if line.quantization == quantization]:
            gains = [1 / c.ratio if ROWS[c.row].lower_is_better else c.ratio for c in chosen]
            places = [names.index(line.row) + offset for line in chosen]
            bars = axes.barh(places, gains, 0.38, label=f"{quantization} against {gguf_type}")
            axes.bar_label(bars, fmt="{:.1f}×", padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1, label=PEER)
    axes.set_yticks(range(len(names)), [_label(ROWS[name]) for name in names])
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xlim(min(0.5, axes.get_xlim()[0]), axes.get_xlim()[1] * 1.3)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.set_xlabel(f"Times better than {PEER} (medians, log scale)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})

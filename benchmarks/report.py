"""The rows as one table, as JSON and as a chart."""

import json
import platform
import statistics
from pathlib import Path

import torch

from benchmarks.measure import DEVICE

# Every other side is a peer. "algebra" is our code on the torch backend: the rewrites without the kernels.
OWN_SIDES = ("ours", "ours, no graph", "cuda", "triton", "algebra")
# An operator that reaches this share of its ceiling has met its target.
NEAR_CEILING = 0.75


def best_peer(row, peers=None):
    names = [name for name in row["seconds"] if name not in OWN_SIDES and (peers is None or name in peers)]
    return min(names, key=row["seconds"].get)


def speedup(row, peers=None):
    return row["seconds"][best_peer(row, peers)] / row["seconds"]["ours"]


def spread(row):
    """The quartiles of the rounds' own speed-ups."""
    if len(row.get("rounds", {}).get("ours", ())) < 3:
        return ""
    pairs = zip(row["rounds"][best_peer(row)], row["rounds"]["ours"], strict=True)
    low, _, high = statistics.quantiles([theirs / ours for theirs, ours in pairs], method="inclusive")
    return f"{low:.2f}–{high:.2f}"


def machine():
    if DEVICE.type == "cuda":
        name = torch.cuda.get_device_name()
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
        model = next(
            (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
        )
        name = f"{model}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(target, met):
    return target if met else f"{target} MISSED"


def _cells(row, sides):
    seconds = row["seconds"]
    share, target = row.get("floor", 0) / seconds["ours"], ""
    if row.get("target"):
        least = 1 if share >= NEAR_CEILING else row["target"]
        target = _verdict(f"{row['target']}×", speedup(row) >= least)
    if row.get("target") and "against" in row:
        over = speedup(row, row["against"])
        target = _verdict(f"{row['target']}× eager and compiled: {over:.2f}×", over >= row["target"])
    memory = " / ".join(_number(size / 1e6) for size in row.get("memory", ()))
    ceiling = f"{share:.0%}" if share else ""
    times = [_number(seconds[side] * 1e3) if side in seconds else "" for side in sides]
    return [row["work"], *times, f"{speedup(row):.2f}×", spread(row), target, ceiling, memory]


def markdown(rows):
    timed = dict.fromkeys(side for row in rows for side in row["seconds"])
    sides = sorted(timed, key=lambda side: side not in OWN_SIDES)
    table = [
        ["Work (milliseconds)", *sides, "speed-up", "quartiles", "target", "of ceiling", "MB, ours / eager"]
    ]
    for section in dict.fromkeys(row["section"] for row in rows):
        table += [[f"**{section}**"], *(_cells(row, sides) for row in rows if row["section"] == section)]
    widths = [
        max(len(cells[column]) for cells in table if len(cells) > column) for column in range(len(table[0]))
    ]
    table.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = [machine(), ""]
    for first, *rest in table:
        padded = [
            cell.rjust(width) for cell, width in zip(rest or [""] * len(widths), widths[1:], strict=False)
        ]
        lines.append(f"| {' | '.join([first.ljust(widths[0]), *padded])} |")
    lines.append("")
    for section, target in {row["section"]: row["in_mean"] for row in rows if row.get("in_mean")}.items():
        speedups = [speedup(row) for row in rows if row.get("in_mean") and row["section"] == section]
        mean = statistics.geometric_mean(speedups)
        verdict = _verdict(f"target {target}×", mean >= target)
        lines.append(f"- {section}: {mean:.2f}× in the geometric mean of {len(speedups)} rows ({verdict})")
    return "\n".join(lines) + "\n"


def _chart(rows, path):
    from refseg_fast.pictures.figures import figure

    with figure(path, 8, 0.8 + 0.3 * len(rows)) as sheet:
        axes = sheet.subplots()
        bars = axes.barh([row["headline"] for row in rows], [speedup(row) for row in rows], color="#3b6fb6")
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xlabel="Speed-up over the fastest PyTorch form", title=machine())


def save(rows, folder):
    """Returns the table."""
    results = {"machine": machine(), "rows": [row | {"speedup": speedup(row)} for row in rows]}
    (folder / "results.json").write_text(json.dumps(results, indent=1))
    (folder / "results.md").write_text(markdown(rows), encoding="utf-8")
    if headlines := [row for row in rows if row.get("headline")]:
        try:
            _chart(headlines, folder / "speedups.png")
        except ModuleNotFoundError:
            print("No chart: matplotlib is not installed.")
    return f"\n{markdown(rows)}\nSaved in {folder}"

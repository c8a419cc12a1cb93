"""Sets the samples against the targets, as a Markdown table and as a picture."""

import contextlib
from collections.abc import Callable, Iterator
from statistics import median
from typing import TypedDict

from overhead import Timings
from report import row, table
from timeline import COLOURS, GIB, WIDTH, text
from trials import Sample

# The parameters of model_server.py, at two bytes each.
MODEL_BYTES = 2 * 8_030_261_248
# Until these have passed, servers are still making their first copies.
WARM_UP_ROUNDS = 2


class Results(TypedDict):
    samples: dict[str, list[Sample]]
    overhead: dict[str, Timings]
    problems: list[str]


class Figures:
    """Times are in seconds. A figure whose part was not measured raises one of MISSING."""

    MISSING = (LookupError, ValueError)

    def __init__(self, results: Results) -> None:
        self.samples = results["samples"]

    def of(self, part: str, *keys: str) -> float:
        return median(sum(sample[key] for key in keys) for sample in self.samples[part])

    def steady(self, key: str) -> float:
        return median(s[key] for s in self.samples["servers"] if s["round"] > WARM_UP_ROUNDS)

    def resident(self) -> float:
        return median(s["seconds"] for s in self.samples["servers"] if s["round"] == 0)

    def limit(self, size: float) -> float:
        return size / self.of("link", "in") + self.resident()

    def checkpoint(self) -> float:
        """With servers asked in turn, one must leave before another returns."""
        return self.of("checkpoint", "out", "in", "seconds")


def verdict(title: str, measured: str, figure: str, target: str, met: bool) -> str:
    return row(title, measured, figure, target, "met" if met else "MISSED")


def rows(results: Results) -> Iterator[str]:
    f = Figures(results)
    with contextlib.suppress(*f.MISSING):
        speeds = f"{f.of('link', 'in') / 1e9:.1f} GB/s in, {f.of('link', 'out') / 1e9:.1f} out"
        yield row("The link, with pinned memory", speeds, "", "", "")
    with contextlib.suppress(*f.MISSING):
        answer, restored = f.steady("seconds"), f.steady("restore_bytes")
        limit, whole = f.limit(restored), f.limit(MODEL_BYTES)
        yield verdict(
            "An answer from five servers in 36 GiB",
            f"{answer:.3f} s; resident {f.resident():.3f} s; the limit is {limit:.3f} s for the "
            f"{restored / GIB:.1f} GiB restored, and {whole:.3f} s for the whole model",
            f"{answer / limit:.2f} times the limit ({answer / whole:.2f} for the whole model)",
            "1.2 at most",
            restored > 0 and answer <= 1.2 * limit,
        )
    with contextlib.suppress(*f.MISSING):
        peer, both = f.of("offload", "seconds"), f.of("offload", "with_rest")
        ratio = peer / f.steady("seconds")
        measured = f"{peer:.2f} s; {both:.2f} s with `model.cpu()`"
        yield verdict("`model.cuda()`", measured, f"{ratio:.1f} times", "5 at least", ratio >= 5)
    with contextlib.suppress(*f.MISSING):
        ratio = f.checkpoint() / f.steady("seconds")
        yield verdict(
            "The driver's checkpoint and restore",
            f"{f.checkpoint():.2f} s; {f.of('checkpoint', 'in', 'seconds'):.2f} s to return alone",
            f"{ratio:.1f} times",
            "15 at least",
            ratio >= 15,
        )
    with contextlib.suppress(*f.MISSING):
        size, seconds = (f.samples["suspend"][0][key] for key in ("spill_bytes", "spill_seconds"))
        share = size / seconds / f.of("link", "out")
        measured = f"{size / GIB:.1f} GiB in {seconds:.2f} s"
        yield verdict("A first spill", measured, f"{share:.0%} of the link", "40%", share >= 0.4)
    with contextlib.suppress(*f.MISSING):
        again = f.samples["suspend"][1:]
        ms = 1000 * median(sample["spill_seconds"] for sample in again)
        measured = f"{median(sample['spill_bytes'] for sample in again) / GIB:.1f} GiB"
        yield verdict("Spilling unchanged memory", measured, f"{ms:.1f} ms", "50 ms", ms <= 50)
    for part, title, most in (("step", "A training step", 1), ("tiny", "1,000 tiny kernels", 2)):
        with contextlib.suppress(*f.MISSING):
            timings = results["overhead"][part]
            without, under_run = timings["without"], timings["under_run"]
            extra = 100 * median(b / a - 1 for a, b in zip(without, under_run, strict=True))
            measured = f"{median(under_run):.3f} ms; {median(without):.3f} ms without `run`"
            yield verdict(title, measured, f"{extra:+.2f}%", f"{most}%", extra <= most)


def markdown(results: Results) -> str:
    lines = table(["", "Measured (medians)", "Figure", "Target", ""], list(rows(results)))
    return "\n".join(lines + results["problems"])


def picture(results: Results) -> str | None:
    """An SVG picture with a bar for each way to get an answer, if any was measured."""
    f = Figures(results)
    ways: list[tuple[str, str, Callable[[], float]]] = [
        ("The link's limit", "#999", lambda: f.limit(f.steady("restore_bytes"))),
        ("membroker run", COLOURS[0], lambda: f.steady("seconds")),
        ("PyTorch's model.cuda()", COLOURS[1], lambda: f.of("offload", "seconds")),
        ("The driver's checkpoint and restore", COLOURS[1], f.checkpoint),
    ]
    bars = []
    for title, colour, measure in ways:
        with contextlib.suppress(*f.MISSING):
            bars.append((title, colour, measure()))
    if not bars:
        return None
    left, top, lane = 230, 38, 30
    scale = (WIDTH - left - 70) / max(seconds for _, _, seconds in bars)
    height = top + lane * len(bars) + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(left, top - 14, "Time to an answer from a 15 GiB model that is off the GPU", "start"),
    ]
    for number, (title, colour, seconds) in enumerate(bars):
        y, length = top + lane * number, seconds * scale
        parts += [
            text(left - 8, y + 14, title),
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="20" fill="{colour}"/>',
            text(left + length + 6, y + 14, f"{seconds:.2f} s", "start"),
        ]
    return "\n".join([*parts, "</svg>\n"])

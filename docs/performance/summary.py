"""Draws the README's plot from the published run: `python docs/performance/summary.py`."""

from pathlib import Path

from matplotlib.figure import Figure

from attnkit.tools.bench.report import Report

FOLDER = Path(__file__).parent
FASTER, SLOWER = "#2a7ab9", "#c8553d"

# Each bar's label, and the suite and the line of its summary that it shows.
BARS = {
    "D 512, both passes / SDPA": ("models", "vae, with backward / sdpa"),
    "Masks as functions, forward / FlexAttention": ("programmable", "from_function, forward / Flex"),
    "Masks as functions, both passes / FlexAttention": ("programmable", "from_function, with backward / Flex"),
    "Prefill and decoding in one call / FA4": ("prefill", "with decoding rows / FA4"),
    "D 64 and 128, forward / best of FA4 and cuDNN": ("forward", "D 64 and 128 / best of cuDNN, FA4"),
    "D 64 and 128, backward / best of FA4 and cuDNN": ("backward", "D 64 and 128 / best of cuDNN, FA4"),
    "Networks at D 64 and 128, both passes / best peer": ("models", "D 64 and 128, with backward / the best peer"),
    "Decoding / cuDNN": ("decode", "attnkit / cuDNN"),
    "A small eager training step / SDPA": ("host", "a small step, with backward / SDPA"),
}


def main() -> None:
    suites = Report.load(FOLDER / "h100.json").suites
    found = {(suite.name, line.what): line.value for suite in suites for line in suite.summary}
    speeds, labels = zip(*sorted((found[place], label) for label, place in BARS.items()), strict=True)
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh(labels, speeds, color=[FASTER if speed >= 1 else SLOWER for speed in speeds])
    axes.bar_label(bars, fmt="{:.2f}", padding=3, bbox={"color": "white", "pad": 1})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("attnkit's speed over the peer's (H100, bf16)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FOLDER / "summary.png", dpi=100)


if __name__ == "__main__":
    main()

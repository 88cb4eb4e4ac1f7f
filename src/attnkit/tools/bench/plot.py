"""A report as a picture: one panel for each suite, one group of bars for each case."""

import io
from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from attnkit.tools.bench.cases import MICROSECONDS
from attnkit.tools.bench.report import Report, SuiteReport
from attnkit.tools.files import write_whole


@rc_context({"text.parse_math": False})  # a dollar in a saved name starts no formula
def save_plot(report: Report, path: Path) -> None:
    """The format is that of the suffix: .png, .svg or .pdf."""
    figure = Figure(figsize=(13, 0.3 + 4 * len(report.suites)), layout="constrained")
    figure.suptitle(report.headline, fontsize="small")
    names = dict.fromkeys(name for suite in report.suites for name in suite.entrants)
    # The palette alternates strong and pale; take the strong ones first.
    colours = {name: colormaps["tab20"](2 * n % 20 + n // 10 % 2) for n, name in enumerate(names)}
    for number, suite in enumerate(report.suites, start=1):
        _panel(figure.add_subplot(len(report.suites), 1, number), suite, colours)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=100)
    write_whole(path, picture.getvalue())


def _panel(axes: Axes, suite: SuiteReport, colours: dict[str, tuple[float, float, float, float]]) -> None:
    cases = suite.cases
    width = 0.8 / max(map(len, cases.values()))
    bars = {}
    for position, results in enumerate(cases.values()):
        for slot, (name, result) in enumerate(results.items()):
            x = position + (slot - (len(results) - 1) / 2) * width
            value = suite.value(result)
            if value is None:
                place = axes.get_xaxis_transform()
                axes.text(x, 0.02, f"{name}: {result.status}", transform=place, rotation=90, ha="center", fontsize=6)
            else:
                bars[name] = axes.bar(x, float(value), width, color=colours[name])
    axes.set_xticks(range(len(cases)), list(cases), rotation=25, ha="right", fontsize="x-small")
    axes.set_xlim(-0.5, len(cases) - 0.5)
    axes.set_ylabel(f"{suite.unit} ({'higher' if suite.unit.endswith('/s') else 'lower'} is better)")
    if suite.unit == MICROSECONDS and bars:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the usual labels are formulas
        axes.yaxis.set_minor_formatter(LogFormatter())
    axes.set_title(suite.title, loc="left")
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)
    if bars:
        axes.legend(list(bars.values()), list(bars), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

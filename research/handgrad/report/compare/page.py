"""A comparison as tables, as a page, and as the document of --json."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.bench.stress.rates import Interval, over
from handgrad.report import render
from handgrad.report.compare.commands import CommandComparison
from handgrad.report.compare.machines import ComparedWorkload, MachineResult, StressedMachine, warnings_of, workloads_of
from handgrad.report.compare.prices import Prices
from handgrad.report.document import Bullets, Figure, Paragraph, Part, Table, sections_of
from handgrad.report.noise_summary import NOISY, RATIO_KEY, ratio_cell
from handgrad.report.stress.page import machine_facts
from handgrad.report.stress.summary import shown, span
from handgrad.report.style import series_colour
from handgrad.system.figures import png_of, tidy
from handgrad.system.words import figure

PAGE = "compare.html"


def _against_best(entry: MachineResult, workload: ComparedWorkload) -> str:
    """The fastest is called the best only if it is clearly ahead of every other."""
    passed = [other for other in workload.entries if other.passed]
    if not entry.passed or len(passed) < 2:
        return ""
    best = max(passed, key=lambda other: (not other.noisy, other.samples_per_second))
    if entry is not best or entry.noisy:
        return ratio_cell(over(entry.rate, best.rate))
    return "best" if all(over(other.rate, best.rate).high < 1 for other in passed if other is not best) else "1"


def _with_interval(value: float, interval: Interval | None) -> str:
    return f"{figure(value)} ({span(interval)})"


def _rate_table(workload: ComparedWorkload) -> Table:
    rows = [
        [
            *(entry.machine, ", ".join(entry.bottlenecks) if entry.passed else "DID NOT PASS"),
            *(figure(entry.samples_per_second), span(entry.spread), _against_best(entry, workload)),
            figure(entry.flops_per_second / 1e12),
            shown(None if entry.noisy else entry.watts, scale=1000 / entry.samples_per_second),
            shown(entry.others_share, ".0%"),
        ]
        for entry in workload.entries
    ]
    header = ["machine", "bottleneck", "samples/s", "spread", "÷ best", "TFLOP/s", "mJ/sample", "other programs"]
    return Table(header, rows, 2, f"{workload.name}: {workload.network}")


class MachineComparison:
    def __init__(self, machines: Sequence[StressedMachine], prices: Prices) -> None:
        self.machines, self.prices, self.workloads = machines, prices, workloads_of(machines)
        self.commands = CommandComparison(machines, prices)
        self.warnings = warnings_of(machines) + prices.warnings(self.workloads) + self.commands.warnings
        self.costs = [cost for workload in self.workloads for cost in prices.costs(workload)]
        self.break_evens = [point for workload in self.workloads for point in prices.break_evens(workload)]
        self.passed = not any(machine.log.failures() for machine in machines)

    def rate_tables(self) -> list[Part]:
        has_ratios = any(len(workload.entries) > 1 for workload in self.workloads)
        key = [Paragraph(RATIO_KEY("en"))] * has_ratios
        return [*map(_rate_table, self.workloads), *key, *self.commands.rate_tables()]

    def cost_tables(self) -> list[Part]:
        costs = [
            [c.workload, c.network, c.machine, c.way, _with_interval(c.per_million_samples, c.interval)]
            for c in self.costs
        ]
        hours = [
            [b.workload, b.bought, b.rented, _with_interval(b.hours, b.interval) if b.hours else "never"]
            for b in self.break_evens
        ]
        parts: list[Part] = [
            Table(["workload", "network", "machine", "", "cost"], costs, 4, "The cost of a million samples"),
            Table(["workload", "bought", "rented", "hours of work"], hours, 3, "When buying becomes cheaper"),
            *self.commands.cost_tables(),
        ]
        if (costs or any(result.cost_of_a_run for result in self.commands.results)) and self.prices.buy:
            rate, life = self.prices.electricity, f"{self.prices.hours:,.0f} hours of work"
            power = f"its GPUs' electricity costs {rate:g} a kWh" if rate else "electricity is left out"
            parts.append(Paragraph(f"A bought machine's price is spread over {life}, and {power}."))
        return parts

    def _figure(self) -> Figure:
        columns = min(2, len(self.workloads))
        rows, most = math.ceil(len(self.workloads) / columns), max(len(w.entries) for w in self.workloads)
        canvas, names = Canvas((10, rows * (1 + 0.42 * most)), layout="constrained"), [m.name for m in self.machines]
        for index, workload in enumerate(self.workloads):
            panel = canvas.add_subplot(rows, columns, index + 1)
            for place, entry in enumerate(workload.entries):
                shade = series_colour(names.index(entry.machine))
                hatched: dict[str, Any] = {} if entry.passed else {"fill": False, "hatch": "///", "edgecolor": shade}
                if entry.noisy and entry.passed:
                    panel.text(0.01, place, NOISY("en"), va="center", transform=panel.get_yaxis_transform())
                    continue
                panel.barh(place, entry.samples_per_second, 0.6, color=shade, **hatched)
                if entry.spread:
                    panel.plot(entry.spread, [place] * 2, color="black", marker="|", linewidth=1)
            labels = [textwrap.fill(entry.machine[-48:], 24) for entry in workload.entries]
            panel.set_yticks(range(len(labels)), labels, parse_math=False)
            title = textwrap.fill(f"{workload.name}: {workload.network}"[:100], 50)
            panel.set_title(title, fontsize=10, parse_math=False)
            panel.set(xlabel="samples/s", xlim=(0, None), ylim=(most - 0.4, -0.6))
            panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
            tidy(panel, label_size=8)
        caption = "Each bar sums a machine's workers, and its line shows the spread. A hatched bar failed its checks."
        return Figure("compare-rates", png_of(canvas), caption)

    def _machine_table(self) -> Table:
        facts = [machine_facts(machine.log.header) for machine in self.machines]
        for own, machine in zip(facts, self.machines, strict=True):
            for title, prices in (("price", self.prices.buy), ("rent an hour", self.prices.rent)):
                own |= {title: f"{prices[machine.name]:,.12g}"} if machine.name in prices else {}
        names = dict.fromkeys(name for own in facts for name in own)
        rows = [[name, *(own.get(name, "") for own in facts)] for name in names]
        return Table(["", *(machine.name for machine in self.machines)], rows, len(rows[0]))

    def files(self) -> dict[str, bytes]:
        sections: dict[str, list[Part]] = {
            "Warnings": [Bullets(self.warnings)],
            "Throughput": [*([self._figure()] if self.workloads else []), *self.rate_tables()],
            "Costs": self.cost_tables(),
            "Machines": [self._machine_table()],
        }
        return render.files("compare", "Machines side by side", sections_of(sections), "en")

    def document(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "warnings": self.warnings,
            "workloads": list(map(asdict, self.workloads)),
            "costs": list(map(asdict, self.costs)),
            "break_even": list(map(asdict, self.break_evens)),
            "commands": list(map(asdict, self.commands.results)),
            "commands_break_even": self.commands.break_evens(),
            "machines": {machine.name: asdict(machine.log.header) for machine in self.machines},
        }

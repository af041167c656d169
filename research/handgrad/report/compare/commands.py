"""Runs of a user's own job on several machines. The unit of work is one run of the command."""

from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.bench.stress.command_verdict import JobRun, stages_of_command
from handgrad.report.compare.machines import StressedMachine
from handgrad.report.compare.prices import Prices
from handgrad.report.document import Paragraph, Part, Table
from handgrad.report.stress.command import ONE_RUN_EACH, command_text, noise_of, size, title_of
from handgrad.system.words import figure


@dataclass(frozen=True)
class CommandResult:
    """One machine, with as many copies at once as it ran."""

    machine: str
    command: str
    copies: int
    bottlenecks: list[str]
    seconds: float  # of the slowest copy
    runs_per_hour: float | None  # of all copies; None unless each ended well, and no other program disturbed it
    peak_ram_bytes: int  # of one copy
    peak_gpu_bytes: int | None  # on one GPU
    watts: float | None  # of its GPUs alone
    cost_of_a_run: dict[str, float]  # if "bought", and if "rented"


def _why_untimed(machine: StressedMachine, runs: Sequence[JobRun]) -> str | None:
    if machine.log.failures() or not all(run.is_finished for run in runs):
        return "its job did not run to the end"
    return noise_of(runs)


def _result(machine: StressedMachine, runs: list[JobRun], prices: Prices) -> CommandResult:
    copies, watts = runs[0].copies, [run.mean(lambda sample: sample.reading.watts) for run in runs]
    rate = None if _why_untimed(machine, runs) else sum(3600 / run.seconds for run in runs[:copies])
    power = sum(filter(None, watts)) if all(watts) else None
    return CommandResult(
        machine=machine.name,
        command=command_text(machine.log.header),
        copies=copies,
        bottlenecks=list(dict.fromkeys(map(title_of, runs))),
        seconds=max(run.seconds for run in runs),
        runs_per_hour=rate,
        peak_ram_bytes=max(run.resident_bytes for run in runs),
        peak_gpu_bytes=max((run.gpu_bytes for run in runs if run.gpu_bytes is not None), default=None),
        watts=power,
        cost_of_a_run={way: cost / rate for way, cost in prices.hourly(machine.name, power).items()} if rate else {},
    )


class CommandComparison:
    def __init__(self, machines: Sequence[StressedMachine], prices: Prices) -> None:
        stages = [(machine, stages_of_command(machine.log)) for machine in machines if machine.log.header.command]
        fullest = [(machine, own[max(own)]) for machine, own in stages if own]
        self.results, self._prices = [_result(machine, runs, prices) for machine, runs in fullest], prices
        causes = {machine.name: _why_untimed(machine, runs) for machine, runs in fullest}
        self.warnings = [f"{name} gets no ratio and no price, because {why}." for name, why in causes.items() if why]
        if len({result.command for result in self.results}) > 1:
            self.warnings.append("The commands differ, so the ratios hold only if they do the same work.")
        unmetered = (result.machine for result in self.results if "bought" in result.cost_of_a_run and not result.watts)
        self.warnings += prices.without_power(unmetered)

    def _rate_table(self) -> Table:
        rates, rows = [result.runs_per_hour for result in self.results if result.runs_per_hour], []
        for result in self.results:
            rate = result.runs_per_hour
            rows.append(
                [
                    *(result.machine, result.command[:60], ", ".join(result.bottlenecks), str(result.copies)),
                    *(figure(result.seconds), figure(rate) if rate else ""),
                    f"{rate / max(rates):.2f}" if rate and rates[1:] else "",
                    *(
                        size(result.peak_ram_bytes),
                        "" if result.peak_gpu_bytes is None else size(result.peak_gpu_bytes),
                    ),
                ]
            )
        header = "machine|command|bottleneck|copies|seconds|runs an hour|÷ best|peak RAM|peak GPU memory"
        return Table(header.split("|"), rows, 3, "Your own job")

    def rate_tables(self) -> list[Part]:
        return [self._rate_table(), Paragraph(ONE_RUN_EACH)] if self.results else []

    def break_evens(self) -> list[dict[str, str | float | None]]:
        """The hours of work on the bought machine after which buying pays, or None if it never does."""
        prices, found = self._prices, list[dict[str, str | float | None]]()
        for bought in (result for result in self.results if "bought" in result.cost_of_a_run):
            for rented in (result for result in self.results if "rented" in result.cost_of_a_run):
                rent = rented.cost_of_a_run["rented"] * (bought.runs_per_hour or 0)
                saved = rent - prices.hourly_electricity(bought.watts)
                hours = prices.buy[bought.machine] / saved if saved > 0 else None
                found.append({"bought": bought.machine, "rented": rented.machine, "hours": hours})
        return found

    def cost_tables(self) -> list[Part]:
        costs = [[r.machine, way, figure(cost)] for r in self.results for way, cost in r.cost_of_a_run.items()]
        hours = [
            [str(bought), str(rented), figure(float(hours)) if hours else "never"]
            for bought, rented, hours in (point.values() for point in self.break_evens())
        ]
        return [
            Table(["machine", "", "cost"], costs, 2, "The cost of one run of your job"),
            Table(["bought", "rented", "hours of work"], hours, 2, "When buying becomes cheaper for your job"),
        ]

"""The `doctor` command."""

from typing import Annotated

import typer

from handgrad.cli.options import Backends, Json, Timeout
from handgrad.cli.output import print_json, print_parts, progress


def doctor(
    card: Annotated[
        str | None, typer.Option(metavar="NAME", help="Answer for this GPU, from its datasheet, and launch nothing.")
    ] = None,
    backends: Backends = None,
    timeout: Timeout = 120,
    as_json: Json = False,
) -> None:
    """Say what this machine has, which back ends it can run, and how to get the others.

    Example: handgrad doctor --card "gtx 1080ti"
    """
    from handgrad.bench.config import chosen_backends
    from handgrad.bench.doctor import answers, findings, machine
    from handgrad.report import doctor_summary as summary

    chosen, _ = chosen_backends(backends, device=None, precision=None)
    if card is not None:
        found, describe = findings.of_card(card, chosen), summary.card_summary
    else:
        with progress("Launching", len(chosen)) as advance:
            here = machine.survey(timeout)
            found = findings.of_machine(here, answers.answer_all(chosen, here, timeout, advance))
        describe = summary.machine_summary
    print_json(found) if as_json else print_parts(describe(found))
    if findings.is_failure(found, by_name=backends is not None):
        raise typer.Exit(1)

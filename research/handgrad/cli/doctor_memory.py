"""What a machine or a named GPU can take: `doctor` answers for the back ends, and `memory` for a training job."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import BATCH, named_sizes, option
from handgrad.cli.output import note, print_json, print_parts, progress, save
from handgrad.errors import HandgradError

_NET_HELP = "A variant from 1 to 18, sizes such as 784-256-10, a .py file, mnist or cifar10."


def doctor(
    card: Annotated[
        str | None, typer.Option(metavar="NAME", help="Answer for this GPU, from its datasheet, and launch nothing.")
    ] = None,
    backends: options.Backends = None,
    timeout: options.Timeout = 120,
    as_json: options.Json = False,
) -> None:
    """Say what this machine has, which back ends it can run, and how to get the others.

    Example: handgrad doctor --card "gtx 1080ti"
    """
    from handgrad.bench.config import chosen_backends
    from handgrad.bench.doctor import answers, findings, machine
    from handgrad.bench.timing.locks import alone_on, first_gpu
    from handgrad.report import doctor_summary as summary
    from handgrad.system.hardware.host import allowed_cores

    chosen, _ = chosen_backends(backends, device=None, precision=None)
    if card is not None:
        found, describe = findings.of_card(card, chosen), summary.card_summary
    else:
        with alone_on(allowed_cores(), [first_gpu()], note), progress("Launching", len(chosen)) as advance:
            here = machine.survey(timeout)
            found = findings.of_machine(here, answers.answer_all(chosen, here, timeout, advance))
        describe = summary.machine_summary
    print_json(found) if as_json else print_parts(describe(found))
    if findings.is_failure(found, by_name=backends is not None):
        raise typer.Exit(1)


def memory(
    net: Annotated[str, typer.Argument(metavar="NET", help=_NET_HELP)],
    batch: options.Batch = BATCH,
    optimizer: Annotated[str, typer.Option(help="sgd, momentum, adam or adamw.")] = "adam",
    precision: options.TrainingPrecision = None,
    backend: Annotated[
        str, typer.Option(help="jax, triton, wmma, cublas, jax-autodiff, or torch for a plain PyTorch loop.")
    ] = "jax",
    samples: Annotated[int | None, option("Rows in the data set.")] = None,
    vram: Annotated[str | None, option("A budget, such as 4GB.", metavar="SIZE")] = None,
    card: Annotated[str | None, option("A GPU as the budget, such as 'RTX 3060'.", metavar="NAME")] = None,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    loss: options.Loss = None,
    measure: Annotated[bool, option("Also run the job on this machine's GPU.", "--measure")] = False,
    plot: Annotated[Path | None, option("Draw memory against batch into a PNG file.", metavar="FILE")] = None,
    as_json: options.Json = False,
) -> None:
    """Say how much GPU memory training needs, and which GPUs it fits. It needs no GPU.

    Example: handgrad memory 10000-30000-10 --samples 500000 --card "GTX 1650"
    """
    from handgrad.bench.estimate import job as estimate
    from handgrad.model import open_network
    from handgrad.report.memory_summary import summary

    is_example = net.strip().lower() in estimate.EXAMPLES
    if is_example and (n, m, loss, size or None) != (None,) * 4:
        raise HandgradError(
            f"{net} is a ready example, so it takes no --n, --m, --size or --loss; give layer sizes instead"
        )
    if plot and plot.suffix.lower() != ".png":
        raise HandgradError(f"--plot writes a PNG file, so its name must end in .png, which {plot} does not")
    found = estimate.memory(
        net if is_example else open_network(net, n, m, loss and loss.replace("-", "_"), named_sizes(size)),
        batch=batch,
        optimizer=optimizer,
        precision=precision,
        backend=backend,
        samples=samples,
        vram=vram,
        card=card,
        measure=measure,
    )
    if plot:
        from handgrad.report.memory_plot import memory_picture
        from handgrad.system.folders import alone_in

        with alone_in(plot.parent, "job"):
            save({plot.name: memory_picture(found)}, plot.parent)
        note(f"Wrote {plot}")
    print_json(asdict(found)) if as_json else print_parts(summary(found))
    raise typer.Exit(1 if found.fits is False else 0)

"""What a machine or a named GPU can take: `doctor` answers for the back ends, and `memory` for a training job."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import named_sizes, option
from handgrad.cli.output import note, print_json, print_parts, progress, save
from handgrad.errors import HandgradError

_NET_HELP = (
    "A PyTorch, Keras or JAX model as model.py:build; mnist-cnn, cifar10-cnn, resnet18 or resnet50; a perceptron as "
    "mnist, cifar10 or sizes such as 784-256-10; a variant from 1 to 18; or a network's .py file."
)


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
    inputs: Annotated[
        list[str] | None,
        option(
            "The shape of one sample, such as 3x224x224 or 512:int64; one for each input.", "--input", metavar="SHAPE"
        ),
    ] = None,
    batch: Annotated[int | None, option("Rows in a batch.  [default: 256]")] = None,
    optimizer: Annotated[str | None, option("sgd, momentum, adam or adamw.  [default: adam]")] = None,
    precision: options.TrainingPrecision = None,
    backend: Annotated[
        str | None,
        option("jax, triton, wmma, cublas, jax-autodiff, or torch for a plain PyTorch loop.  [default: jax]"),
    ] = None,
    samples: Annotated[int | None, option("Rows in the data set.")] = None,
    vram: Annotated[str | None, option("A budget, such as 4GB.", metavar="SIZE")] = None,
    card: Annotated[
        list[str] | None, option("A GPU as the budget, such as 'RTX 3060'. Repeat it to compare.", metavar="NAME")
    ] = None,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    loss: options.Loss = None,
    measure: Annotated[bool, option("Also run the job on this machine's GPU.", "--measure")] = False,
    plot: Annotated[Path | None, option("Draw memory against batch into a PNG file.", metavar="FILE")] = None,
    as_json: options.Json = False,
) -> None:
    """Say how much GPU memory training needs, and which GPUs it fits. It needs no GPU.

    Example: handgrad memory resnet50 --batch 96 --card "RTX 3060" --card "RTX 4090"
    """
    from handgrad.bench.estimate import job as estimate
    from handgrad.bench.estimate.models import is_named_model
    from handgrad.model import open_network
    from handgrad.report.memory_summary import summary

    is_sized = (n, m, size or None) != (None,) * 3
    if is_sized and is_named_model(net):
        raise HandgradError(f"{net} is a ready example or model, so it takes no --n, --m or --size")
    if plot and plot.suffix.lower() != ".png":
        raise HandgradError(f"--plot writes a PNG file, so its name must end in .png, which {plot} does not")
    found = estimate.memory(
        open_network(net, n, m, loss and loss.replace("-", "_"), named_sizes(size)) if is_sized else net,
        input_shape=inputs or None,
        loss=None if is_sized else loss,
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

"""`bench`: one network, timed on each back end."""

import typer

from handgrad.cli.options import (
    BATCH,
    TIMEOUT,
    Backends,
    Batch,
    Device,
    Json,
    M,
    N,
    Net,
    Precision,
    Size,
    Threads,
    Timeout,
    named_sizes,
)
from handgrad.cli.output import listed, print_json, print_parts, progress
from handgrad.errors import whole_number
from handgrad.report.document import Paragraph


def bench(
    net: Net,
    n: N = None,
    m: M = None,
    size: Size = None,
    batch: Batch = BATCH,
    backends: Backends = None,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Time forward, backward and step. Unless told otherwise, a back end uses the GPU if it can, in fp32 (wmma: fp16).

    Example: handgrad bench 7 --n 4096 --batch 1024 --backends torch,cpp --device cpu
    """
    from handgrad.bench.config import chosen_backends, default_runner
    from handgrad.bench.timing.bench import run_bench
    from handgrad.model.networks import open_network
    from handgrad.report import timing_summary as summary
    from handgrad.system import storage
    from handgrad.system.hardware.gpu import find_gpu
    from handgrad.system.hardware.host import keep_to_cores

    if threads:
        keep_to_cores(threads)
    network = open_network(net, n, m, sizes=named_sizes(size))
    chosen, device = chosen_backends(backends, device, precision)
    runners = [default_runner(info, device, precision, bool(find_gpu())) for info in chosen]
    records = run_bench(network, whole_number("batch", batch), runners, timeout, progress)
    if as_json:
        print_json({"results": list(map(storage.as_json, records))})
    else:
        table = [summary.overview_table(records)] if summary.timed(records) else []
        print_parts(
            [Paragraph(f"{network}, batch {batch}"), *table, *listed("Not timed:", summary.missing_rows(records))]
        )
    tolerated = ("ok",) if backends else ("ok", "skipped")
    raise typer.Exit(0 if summary.timed(records) and all(record.status in tolerated for record in records) else 1)

"""Times `triton` at two odd sizes and in fp16, against the wide shape in bf16.

python experiments/scripts/time_cliffs.py OUT_FOLDER
"""

import statistics
import sys
from pathlib import Path

from handgrad.bench.check.schedule import Runner
from handgrad.bench.suite.entries import Contender, cases
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.suite.run import run_suite
from handgrad.system.folders import require_writable, write_files
from handgrad.system.storage import as_lines

SHAPES = {"bf16": ("8191x8200", "8191x8193", "wide"), "fp16": ("wide",)}


def main(out: str) -> None:
    require_writable(Path(out))
    records: list[SuiteRecord] = []
    try:
        for precision, shapes in SHAPES.items():
            records += run_suite(cases([], shapes, "gpu")[0], [Contender(Runner("triton", "gpu", precision))], 600)
    finally:
        write_files({"cliffs.jsonl": as_lines(records).encode()}, Path(out))
    if failed := [record for record in records if record.status != "ok"]:
        raise SystemExit("\n".join(f"{record.network}, {record.shape}: {record.reason}" for record in failed))
    medians = {(record.precision, record.shape, record.network): record.median() for record in records}
    for group in (("bf16", "8191x8200"), ("bf16", "8191x8193"), ("fp16", "wide")):
        ratios = [ms / medians["bf16", "wide", key[2]] for key, ms in medians.items() if key[:2] == group]
        figures = f"{statistics.geometric_mean(ratios):.3f} times as long, and at most {max(ratios):.2f}"
        print(f"{len(ratios)} variants in {' at '.join(group)}: {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times `triton` beside the standard shapes' sizes and in fp16, against those shapes in bf16. It prints JSON lines."""

import statistics
import sys

from handgrad.checking.schedule import Runner
from handgrad.storage import as_lines
from handgrad.suite.entries import Contender, cases
from handgrad.suite.run import SuiteRecord, run_suite

SHAPES = {"bf16": ("tall", "wide", "8191x8200", "8191x8193"), "fp16": ("tall", "wide")}


def main() -> None:
    records: list[SuiteRecord] = []
    for precision, shapes in SHAPES.items():
        records += run_suite(cases([], shapes, "gpu")[0], [Contender(Runner("triton", "gpu", precision))], 600)
    sys.stdout.write(as_lines(records))
    if failed := [record for record in records if record.status != "ok"]:
        raise SystemExit("\n".join(f"{record.network}, {record.shape}: {record.reason}" for record in failed))
    medians = {(record.precision, record.shape, record.network): record.median() for record in records}
    for precision, shape in (("bf16", "8191x8200"), ("bf16", "8191x8193"), ("fp16", "tall"), ("fp16", "wide")):
        standard = "tall" if shape == "tall" else "wide"
        ratios = [
            ms / medians["bf16", standard, key[2]] for key, ms in medians.items() if key[:2] == (precision, shape)
        ]
        figures = f"{statistics.geometric_mean(ratios):.3f} times, and at most {max(ratios):.2f}"
        print(
            f"{len(ratios)} variants at {shape} in {precision}, against {standard} in bf16: {figures}", file=sys.stderr
        )


if __name__ == "__main__":
    main()

"""One tiny step of a back end, in a process of its own, checked against float64."""

import re
from dataclasses import dataclass
from typing import Literal

from handgrad.backends import BackendInfo
from handgrad.bench.check.run import compare
from handgrad.bench.check.schedule import SIZES, Comparison, Runner, Subject
from handgrad.bench.pool import Pool, outcome
from handgrad.model.networks import network
from handgrad.system.workers import job_environment

_VARIANT = 7  # it has matmuls both ways, and an activation


@dataclass(frozen=True)
class LaunchResult:
    outcome: Literal["right", "wrong", "refused", "broken", "hung"]
    reason: str = ""
    advice: str = ""  # the back end's own, if it refused
    error: float | None = None


def launch(pool: Pool, info: BackendInfo, device: str) -> LaunchResult:
    batch, n, m = SIZES["small"]
    subject = Subject(str(_VARIANT), "small", network(_VARIANT, n, m), batch)
    comparison = Comparison(subject, Runner(info.name, device, info.precisions[0]), against="numpy")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}  # a CUDA build may start the GPU unasked
    environment = job_environment(threads=1, device=device) | hidden
    with pool.worker(environment) as worker:
        fields = outcome(compare, worker, comparison)
    reason, error = fields.get("reason", ""), fields.get("error")
    if fields["status"] == "ok":
        return LaunchResult("right", error=error)
    if "tensor" in fields:
        return LaunchResult("wrong", f"it gave wrong numbers: {reason}", error=error)
    if fields["status"] == "skipped":  # by custom, the message is "cause; remedy"
        cause, _, advice = re.sub(r"^\S+ cannot run[^:]*: ", "", reason).rpartition("; ")
        return LaunchResult("refused", cause, advice) if cause else LaunchResult("refused", advice)
    return LaunchResult("hung" if fields["status"] == "timeout" else "broken", reason)

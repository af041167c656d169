"""One tiny step of a back end, in a process of its own, checked against float64."""

from dataclasses import dataclass
from typing import Literal

from handgrad.backends import BackendInfo
from handgrad.bench.check.run import judge, measure
from handgrad.bench.check.schedule import SIZES, Comparison, Runner, Subject
from handgrad.bench.doctor.crew import Crew
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.model.networks import network
from handgrad.system.workers import WorkerTimeoutError, job_environment

_VARIANT = 7  # it has matmuls both ways, and an activation


@dataclass(frozen=True)
class Launch:
    outcome: Literal["right", "wrong", "refused", "broken", "hung"]
    reason: str = ""
    advice: str = ""  # the back end's own, if it refused
    error: float | None = None


def launch(crew: Crew, info: BackendInfo, device: str) -> Launch:
    batch, n, m = SIZES["small"]
    subject = Subject(str(_VARIANT), "small", network(_VARIANT, n, m), batch)
    comparison = Comparison(subject, Runner(info.name, device, info.precisions[0]), against="numpy")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}  # a CUDA build may start the GPU unasked
    environment = job_environment(threads=1, device=device) | hidden
    try:
        record = judge(comparison, *crew.call(measure, comparison, environment=environment))
    except BackendUnavailableError as error:  # by custom, its message is "reason; remedy"
        message = str(error).removeprefix(f"{info.name} cannot run: ")
        reason, _, advice = message.rpartition("; ")
        return Launch("refused", reason, advice) if reason else Launch("refused", message)
    except HandgradError as error:
        return Launch("hung" if isinstance(error, WorkerTimeoutError) else "broken", str(error))
    if record.status == "ok":
        return Launch("right", error=record.error)
    return Launch("wrong", f"it gave wrong numbers: {record.reason}", error=record.error)

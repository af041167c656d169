"""How long a run lasts, and which schedule its learning rate follows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.settings import Settings, flag

_SYNTHETIC_EPOCHS = 10  # such a run tries a network or a back end, and nobody needs its weights
_MOST_EPOCHS = 1000
_PATIENT_STEPS, _LEAST_PATIENCE, _MOST_PATIENCE = 2000, 6, 60  # the last two are in epochs
_WARMUP_SHARE = 0.05
_OF_EARLY_STOPPING = ("patience", "max_epochs")


def require_one_end(given: Mapping[str, Any], settings: Settings) -> None:
    """`settings` may also hold a resumed run's options, which `given` lacks."""
    if settings.epochs and (idle := [name for name in _OF_EARLY_STOPPING if given.get(name) is not None]):
        raise HandgradError(
            f"{flag(idle[0])} has no effect, because this run takes exactly --epochs {settings.epochs}; "
            "a run that is started without --epochs stops by itself, within --max-epochs"
        )


def with_synthetic_epochs(settings: Settings) -> Settings:
    is_open = not (settings.epochs or settings.patience or settings.max_epochs or settings.schedule == "plateau")
    return replace(settings, epochs=_SYNTHETIC_EPOCHS) if is_open else settings


def with_schedule(settings: Settings, steps_per_epoch: int) -> Settings:
    """Chooses what the options leave open of the patience, the cap, the schedule and its warm-up."""
    schedule = settings.schedule or ("plateau" if settings.keeps_best else "constant")
    if schedule == "plateau" and not settings.keeps_best:
        raise HandgradError("--schedule plateau is for a run that stops by itself; leave out --epochs, or use cosine")
    if settings.warmup is not None and schedule != "cosine":
        raise HandgradError("--warmup has no effect without --schedule cosine")
    if schedule == "cosine":
        if not settings.epochs:
            raise HandgradError("--schedule cosine needs --epochs, because its rate falls to 0 at the last step")
        steps = settings.epochs * steps_per_epoch
        warmup = int(_WARMUP_SHARE * steps) if settings.warmup is None else settings.warmup
        if warmup >= steps:
            raise HandgradError(f"--warmup {warmup} must be less than the {count(steps, 'step')} of this run")
        settings = replace(settings, warmup=warmup)
    if not settings.epochs:
        patience = min(max(_PATIENT_STEPS // steps_per_epoch, _LEAST_PATIENCE), _MOST_PATIENCE)
        cap = settings.max_epochs or _MOST_EPOCHS
        settings = replace(settings, patience=settings.patience or patience, max_epochs=cap)
    return replace(settings, schedule=schedule)

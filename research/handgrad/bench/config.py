"""What a job is run on."""

from handgrad.backends import BACKENDS, BackendInfo, backend_named, check_support, device_named
from handgrad.errors import HandgradError
from handgrad.model.precision import precision_named


def chosen_backends(
    names: str | None, device: str | None, precision: str | None
) -> tuple[list[BackendInfo], str | None]:
    """The back ends, and the device in its usual spelling. A back end that is named must suit the other options."""
    device = None if device is None else device_named(device)
    if precision is not None:
        precision_named(precision)
    if names is None:
        return list(BACKENDS.values()), device
    backends = [backend_named(name) for name in dict.fromkeys(name.strip() for name in names.split(",")) if name]
    if not backends:
        raise HandgradError(f"--backends names no back end; choose from {', '.join(BACKENDS)}")
    for info in backends:
        check_support(info, precision, device)
    return backends, device

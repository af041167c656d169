"""The sensors, through nvidia-ml-py's own wrappers, over a stand-in for the driver's library."""

import pynvml
import pytest

from handgrad.bench.stress import devices
from handgrad.bench.stress.devices import OfferedGpu, choose_places
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.system.hardware.sensors import GpuSettings, SensorReading, Sensors

ADDRESSES = [b"0000:01:00.0", b"0000:02:00.0", b"0000:0A:00.0"]
CLOCKS = {pynvml.NVML_CLOCK_SM: 1410, pynvml.NVML_CLOCK_MEM: 2619}
ANSWERS = {  # in the units of nvml.h
    "GetUtilizationRates": {"gpu": 97, "memory": 41},
    "GetMemoryInfo": {"used": 2**33},
    "GetTemperatureV": {"temperature": 71},
    "GetTemperature": 70,
    "GetPowerUsage": 698_500,
    "GetEnforcedPowerLimit": 500_000,
    "GetPowerManagementDefaultLimit": 700_000,
    "GetMaxClockInfo": 1980,
    "GetCurrentClocksEventReasons": pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonGpuIdle,
    "GetCurrentClocksThrottleReasons": 0x20 | 0x40 | 0x08,
    "GetCurrPcieLinkGeneration": 3,
    "GetCurrPcieLinkWidth": 4,
    "GetMaxPcieLinkGeneration": 5,
    "GetMaxPcieLinkWidth": 16,
}


@pytest.fixture
def errors(monkeypatch):
    """Three GPUs. Put an error's code under a call's name to make it fail. A call that sets anything is a KeyError."""
    failing = {}

    def function_named(full_name):
        name = full_name.removeprefix("nvmlDevice").removesuffix("_v2")
        if failing.get(name) == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise pynvml.NVMLError(failing[name])
        return lambda *args: failing.get(name) or answer(name, *args[:-1], out=args[-1]._obj)

    def answer(name, *args, out):
        if name == "GetHandleByPciBusId":
            out.contents = pynvml.cast(1 + ADDRESSES.index(args[0].value), type(out)).contents
            return 0
        special = {
            "GetCount": lambda: len(ADDRESSES),
            "GetIndex": lambda: pynvml.cast(args[0], pynvml.c_void_p).value - 1,
            "GetClockInfo": lambda: CLOCKS[args[1].value],
        }
        value = special[name]() if name in special else ANSWERS[name]
        for field, content in (value if isinstance(value, dict) else {"value": value}).items():
            assert hasattr(out, field)
            setattr(out, field, content)
        return 0

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", function_named)
    return failing


def test_every_reading_arrives_in_its_unit(errors):
    sensors = Sensors("0000:02:00.0")
    assert sensors.number() == 1
    assert sensors.read() == SensorReading(0.97, 0.41, 2**33, 71, 698.5, 1410, 2619, ["power cap"], 3, 4)
    assert sensors.settings() == GpuSettings(500, 700, 1980, 5, 16)


def test_an_old_driver_is_asked_by_the_old_names(errors):
    errors |= dict.fromkeys(("GetTemperatureV", "GetCurrentClocksEventReasons"), pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    reading = Sensors("0000:01:00.0").read()
    assert (reading.celsius, reading.throttles) == (70, ["hardware slowdown", "heat"])


@pytest.mark.parametrize("code", ["NOT_SUPPORTED", "GPU_IS_LOST", "NO_PERMISSION", "FUNCTION_NOT_FOUND", "UNKNOWN"])
def test_a_missing_sensor_is_unknown_and_spoils_no_other(errors, code):
    sensors = Sensors("0000:01:00.0")
    errors["GetPowerUsage"] = getattr(pynvml, f"NVML_ERROR_{code}")
    assert [name for name, value in vars(sensors.read()).items() if value is None] == ["watts"]
    errors |= dict.fromkeys((*ANSWERS, "GetClockInfo"), errors["GetPowerUsage"])
    assert (sensors.read(), sensors.settings()) == (SensorReading(), GpuSettings())


def test_an_address_that_nvml_does_not_know(errors):
    errors["GetHandleByPciBusId"] = pynvml.NVML_ERROR_NOT_FOUND
    assert (Sensors("0000:01:00.0").number(), Sensors("0000:01:00.0").read()) == (None, SensorReading())


def offer(monkeypatch, numbers, visible=None):
    """CUDA's order is that of `numbers`, as when the fastest GPU comes first."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cards = [OfferedGpu(f"model {k}", ADDRESSES[k].decode(), f"selector of {k}") for k in numbers]
    monkeypatch.setattr(devices, "offered_gpus", lambda: cards)


def placed(cards=None):
    places = choose_places(None, cards, None, None, None)
    return [(p.device.name, p.device.model, p.environment["CUDA_VISIBLE_DEVICES"]) for p in places]


def test_cards_have_the_numbers_of_nvidia_smi_in_any_order_of_cuda(errors, monkeypatch):
    offer(monkeypatch, [2, 0, 1])
    assert placed() == [(f"card {k}", f"model {k}", f"selector of {k}") for k in range(3)]
    assert placed("2, 0") == [placed()[0], placed()[2]]
    offer(monkeypatch, [2], visible="2")
    assert placed() == [("card 2", "model 2", "selector of 2")]
    with pytest.raises(HandgradError, match="no GPU 0 to load; CUDA offers 2, under CUDA_VISIBLE_DEVICES=2"):
        placed("0")


def test_a_card_that_cuda_has_lost_is_not_passed_over(errors, monkeypatch):
    offer(monkeypatch, [0, 2])
    with pytest.raises(BackendUnavailableError, match=r"lists GPU 1, .* --cards 0,2"):
        placed()
    assert len(placed("0,2")) == 2


def test_the_cpu_does_not_stand_in_for_cards_that_cannot_be_used(errors, monkeypatch):
    def require_gpu():
        raise BackendUnavailableError("no GPU")

    offer(monkeypatch, [])
    monkeypatch.setattr(devices, "require_gpu", require_gpu)
    with pytest.raises(BackendUnavailableError):
        placed()
    offer(monkeypatch, [], visible="")
    assert [name for name, *_ in placed()] == ["CPU worker 0"]


@pytest.mark.gpu
def test_a_real_card_is_found_and_read():
    place = choose_places("gpu", None, None, None, None)[0]
    assert place.device.name == f"card {place.sensors.number()}"
    assert 0 < place.sensors.read().celsius < 110 and place.device.settings.most_clock_mhz > 100

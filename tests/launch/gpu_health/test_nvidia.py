import itertools

import pynvml
import pytest

from keepstep.launch import gpu_health
from keepstep.launch.agent import telemetry
from keepstep.launch.gpu_health import nvidia

HEALTHY = {
    "nvmlInit": None,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": "gpu",
    "nvmlDeviceGetTotalEccErrors": 0,
    "nvmlDeviceGetRemappedRows": (3, 0, 0, 0),
    "nvmlDeviceGetCurrentClocksThrottleReasons": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "nvmlDeviceGetTemperature": 70,
    "nvmlDeviceGetTemperatureThreshold": 90,
}


@pytest.mark.parametrize(
    ("call", "answer", "said"),
    [
        ("TotalEccErrors", 2, "2 uncorrected ECC errors"),
        ("RemappedRows", (0, 1, 1, 0), "needs a reset"),
        ("CurrentClocksThrottleReasons", pynvml.nvmlClocksThrottleReasonHwThermalSlowdown, "throttled"),
        ("Temperature", 91, "91 °C"),
        ("HandleByIndex", pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST), "is lost"),
        ("HandleByIndex", pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN), "fallen off the bus"),
        ("Temperature", pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN), "fallen off the bus"),
        ("RemappedRows", pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED), None),
    ],
)
def test_what_nvml_reports_is_named(monkeypatch, call, answer, said):
    def answering(value):
        def function(*_):
            if isinstance(value, Exception):
                raise value
            return value

        return function

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in (HEALTHY | {f"nvmlDeviceGet{call}": answer}).items():
        monkeypatch.setattr(pynvml, name, answering(value))
    reading = nvidia.read("0")
    assert [said in problem for problem in reading.faults + reading.slowdowns] == ([True] if said else [])


def test_a_sample_has_what_the_gpus_tell_and_none_for_the_rest(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def stop(sample):
        raise StopIteration(sample)

    millijoules = itertools.count(step=500)
    for name, answer in (HEALTHY | {"nvmlDeviceGetCount": 2, "nvmlDeviceGetPowerUsage": 300_000}).items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(millijoules))
    monkeypatch.setattr(telemetry, "_FIRST_SECONDS", 0.01)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(StopIteration) as stopped:
        telemetry.watch(stop, "lo", 1, gpus=True)
    assert stopped.value.value.items() >= {"gpu_use": None, "watts": 600, "celsius": 70, "joules": 2}.items()


def test_the_watch_outlives_errors_of_nvml(monkeypatch):
    answers = [
        UnicodeError(),
        [],
        pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED),
        *[["too hot"]] * gpu_health._POLLS,
    ]

    def problems():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    def stop(news):
        raise SystemExit(news.cause)

    monkeypatch.setattr(gpu_health, "_POLL_SECONDS", 0)
    with pytest.raises(SystemExit, match="too hot"):
        gpu_health.watch(stop, problems)

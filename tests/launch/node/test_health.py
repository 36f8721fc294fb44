import pynvml
import pytest

from launch.node import health
from tests.harness import keepstep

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
    assert [said in problem for problem in health.gpu_problems()] == [True] * bool(said)


@pytest.mark.gpu
def test_real_gpus_pass_the_check(tmp_path):
    assert "GPUs are healthy" in keepstep("check", "train.device=cuda", cwd=tmp_path)

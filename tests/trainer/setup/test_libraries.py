from importlib import metadata
from unittest import mock

import pytest

from keepstep.errors import UserError
from keepstep.launch.submit import compose
from keepstep.trainer.setup import libraries

OLD = {"deepspeed": "0.18.6", "torchao": "0.17.0+cu128", "torch": "2.11.0"}


def check(monkeypatch, overrides):
    ((config, _),) = compose.compose(overrides.split())
    monkeypatch.setattr(metadata, "version", OLD.get)
    libraries.check(config)


@pytest.mark.parametrize(
    ("overrides", "library"),
    [("parallel=zero3", "deepspeed"), ("precision=fp8", "torchao"), ("adapter=qlora parallel=fsdp", "torch")],
)
def test_a_feature_that_needs_a_newer_library_names_the_command_to_install_it(monkeypatch, overrides, library):
    with pytest.raises(UserError, match=f"pip install '{library}>="):
        check(monkeypatch, overrides)


def test_fp8_without_torchao_names_the_command_to_install_it():
    ((config, _),) = compose.compose(["precision=fp8"])
    missing = mock.patch.object(metadata, "version", side_effect=metadata.PackageNotFoundError)
    with missing, pytest.raises(UserError, match="pip install 'torchao>="):
        libraries.check(config)


@pytest.mark.parametrize(
    "overrides", ["parallel=fsdp", "adapter=qlora", "parallel=zero3 launcher.python=/other/python"]
)
def test_other_features_take_the_older_libraries(monkeypatch, overrides):
    check(monkeypatch, overrides)

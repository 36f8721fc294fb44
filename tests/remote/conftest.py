import pytest

from tests.servers import s3_server


@pytest.fixture(scope="session")
def _s3(tmp_path_factory):
    with s3_server(tmp_path_factory.getbasetemp() / "s3") as server:
        yield server


@pytest.fixture
def s3(_s3, monkeypatch):
    for name, value in _s3.env.items():
        monkeypatch.setenv(name, value)
    return _s3

import errno
import threading

import pytest

from keepstep.run import storage
from tests.harness import wait_for


def failing(*numbers):
    """An operation that gives these errors, and then 7."""
    errors = [OSError(number, "planted") for number in numbers]

    def operation():
        if errors:
            raise errors.pop(0)
        return 7

    return operation


def test_a_brief_retry_is_only_for_the_errors_of_an_outage():
    assert storage.retry_briefly(failing(errno.ESTALE, errno.EIO)) == 7
    with pytest.raises(PermissionError):
        storage.retry_briefly(failing(errno.EACCES))
    with pytest.raises(OSError, match="planted"):
        storage.retry_briefly(failing(*[errno.ESTALE] * 9))


def test_a_path_that_cannot_be_examined_is_not_absent(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    assert not storage.exists(tmp_path / "none") and storage.names(tmp_path / "none") == []
    for ask in (storage.exists, storage.names):
        with pytest.raises(OSError, match="symbolic links"):
            ask(loop)


def test_a_waiter_outlasts_an_outage_and_takes_absence_as_an_answer():
    assert storage.Waiter().retry("reading", failing(errno.EDQUOT, errno.EIO, errno.EACCES)) == 7
    with pytest.raises(FileNotFoundError):
        storage.Waiter().retry("reading", failing(errno.EIO, errno.ENOENT))


def test_a_waiter_names_its_problem_until_it_is_cancelled():
    waiter = storage.Waiter()

    def cancel():
        wait_for(lambda: waiter.problem == "reading x: planted")
        waiter.cancel()

    threading.Thread(target=cancel).start()
    with pytest.raises(storage.Cancelled):
        waiter.retry("reading x", failing(*[errno.EIO] * 999))
    assert waiter.problem is None


def test_a_stall_becomes_an_error_of_an_outage():
    release = threading.Event()
    with pytest.raises(TimeoutError) as raised:
        storage.within(0.05, release.wait)
    release.set()
    assert raised.value.errno in storage.OUTAGE_ERRNOS

import socket
from functools import partial

import pytest

from keepstep.checkpoint import copies, local
from keepstep.protocol import channel


@pytest.fixture
def peer(tmp_path):
    path = local.path_of(tmp_path, (1, 5), 0)
    path.parent.mkdir()
    path.write_bytes(b"weights")

    def answer(connection):
        for request in connection.read_all():
            copies.answer_read(connection, request, partial(local.path_of, tmp_path))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        channel.serve(listener, b"secret", answer)
        yield listener.getsockname()


def test_a_replica_is_read_only_with_the_secret(peer):
    assert copies.PeerCopy("n", peer, b"secret", (1, 5), 0).read(1, 99) == b"eights"
    with pytest.raises(ConnectionError):
        copies.PeerCopy("n", peer, b"guess", (1, 5), 0).read(0, 7)
    with pytest.raises(OSError, match="No such file"):
        copies.PeerCopy("n", peer, b"secret", (1, 6), 0).size()


def test_a_stranger_gets_no_data_and_plants_none(peer, tmp_path):
    with socket.create_connection(peer) as sock:
        sock.sendall(bytes(16))
        channel.Channel(sock).try_send("ReadReplica", key=[1, 5], rank=0, start=0, count=7)
        answer = b""
        with pytest.raises(ConnectionError):
            while True:
                answer += channel.Channel(sock).receive_bytes(1)
    assert b"weights" not in answer
    assert [path.read_bytes() for path in tmp_path.rglob("*.*")] == [b"weights"]

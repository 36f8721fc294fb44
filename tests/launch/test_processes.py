from keepstep.launch import processes
from keepstep.run.folder import RunFolder


def test_a_child_gets_an_entry_script_that_no_pipe_would_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_entry_script", lambda: b"# padding\n" * 2**18 + b"raise SystemExit(7)")
    assert processes.spawn(RunFolder(tmp_path), env={}).wait(60) == 7

"""The cause that a death is given."""

import signal

import pytest


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("SIGKILL", "killed"),
        ("SIGTERM", "killed"),
        ("SIGSEGV", "segfault"),
        ("SIGFPE", "segfault"),
        ("SIGBUS", "bus_error"),
        ("SIGABRT", "aborted"),
        ("SIGTRAP", "aborted"),
        ("SIGILL", "illegal_instruction"),
    ],
)
def test_each_signal_has_its_cause_and_the_frame_that_crashed_is_named(serve, name, cause):
    server = serve()
    server.shard().crash_in("some/module.py", signal.Signals[name])
    incident = server.run_until_incident()
    assert incident.items() >= {"cause": cause, "signal": name, "exit_code": None}.items()
    assert incident["evidence"][0] == "it was in run, some/module.py line 7"


def test_one_kill_for_memory_explains_one_death(serve):
    server = serve()
    server.cgroups.kills += 1
    for _ in range(2):
        server.shard().die(signal.SIGKILL)
        server.run_until_recovered()
    assert server.incidents("cause") == ["host_oom", "killed"]
    assert "the cgroup's limit is 900 MB" in server.incidents()[0]["evidence"]


def test_a_kill_for_memory_explains_neither_a_crash_nor_a_much_later_kill(serve):
    server = serve()
    server.cgroups.kills += 1
    server.shard().die(signal.SIGSEGV)
    server.run_for(12)
    server.shard().die(signal.SIGKILL)
    server.run_until_incident()
    assert server.incidents("cause") == ["segfault", "killed"]


def test_a_child_of_another_version_ends_the_server_so_that_it_starts_anew(serve):
    server = serve()
    server.shard().report(hello="9.9")
    error = server.run_until_stopped()
    assert error.exit_code == 75
    assert "version 9.9 is installed" in str(error)

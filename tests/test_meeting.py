"""Several launchers on loopback: who is let in, and when the job starts again."""

import signal
import socket
import time
from contextlib import closing, suppress
from queue import SimpleQueue

import pytest
from support import finish, free_port, launching, wait_until, write_script

from paceline.config.settings import from_arguments
from paceline.launch.coordinator import Coordinator
from paceline.launch.job import choose, plan
from paceline.launch.program import Program
from paceline.launch.roster import terms_of
from paceline.runtime.links import Link

pytestmark = pytest.mark.integration
SAY_RANK = ("--no_python", "sh", "-c", "echo $RANK; sleep $0")


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def machine(port):
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", port, "--num_machines", 2]
    return lambda *flags, seconds=0: launching(*address, *flags, *SAY_RANK, seconds)


def test_ranks_follow_the_flag_and_strangers_do_no_harm(machine, port):
    with machine("--machine_rank", 0) as main:
        for junk in (b"GET / HTTP/1.0\r\n\r\n", b'{"kind": "hello"}\n', b"{\xff\n", b"[]\n", b""):
            with wait_until(lambda: connect(port)) as stranger:
                stranger.sendall(junk)
        with machine("--rdzv_id", "another job") as other:
            assert finish(other)[0] == 2
        with machine("--machine_rank", 1) as second:
            assert [finish(main), finish(second)] == [(0, "0\n", ""), (0, "1\n", "")]


def connect(port):
    with suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port))


def test_two_launchers_that_claim_one_rank_are_refused(machine):
    with machine("--machine_rank", 0) as first, machine("--machine_rank", 0) as second:
        for status, _, errors in (finish(first, 20), finish(second, 20)):
            assert status == 2 and "Two launchers claim machine rank 0" in errors


def test_a_claim_that_comes_before_the_main_launchers_own_is_refused_for_both(port):
    flags = {"num_machines": 2, "machine_rank": 0, "main_process_ip": "127.0.0.1"}
    job = plan(Program("executable", ["true"]), choose(from_arguments(flags)))
    hello = {"host": "a", "processes": 1, "rank": 0, "terms": terms_of(job)}
    with closing(Coordinator(job, socket.create_server(("127.0.0.1", port)))) as coordinator:
        for token in ("another's", coordinator.token):
            with closing(Link(connect(port))) as link:
                answers = SimpleQueue()
                link.listen(lambda _, message, answers=answers: answers.put(message))
                link.send("hello", **hello, token=token)
                while (answer := answers.get(timeout=10))["kind"] == "welcome":
                    pass
                assert "Two launchers claim machine rank 0" in answer["report"]


def test_a_running_job_outlives_a_second_claim(machine):
    with machine("--machine_rank", 0, seconds=600) as main, machine("--machine_rank", 1, seconds=600) as second:
        assert second.stdout.readline() == "1\n"
        with machine("--machine_rank", 1) as third:
            assert "Two launchers claim machine rank 1" in finish(third, 20)[2]
        assert main.poll() is None
        second.send_signal(signal.SIGINT)
        assert finish(second)[0] == 130 and "was interrupted" in finish(main)[2]


def test_machines_with_different_settings_are_refused(machine):
    with machine("--machine_rank", 0) as main, machine("--machine_rank", 1, "--mixed_precision", "bf16") as second:
        for status, _, errors in (finish(main), finish(second)):
            assert status == 2 and "has mixed_precision bf16, but the job's main machine has no" in errors


@pytest.mark.parametrize(("rank", "phrase"), [(0, "but not machine rank 1"), (1, "machine 0 is not at 127.0.0.1")])
def test_a_machine_that_never_comes_is_named(machine, rank, phrase):
    with machine("--machine_rank", rank, "--join_timeout", 0.5) as alone:
        status, _, errors = finish(alone)
    assert status and phrase in errors


def test_port_of_another_program(machine, port):
    with socket.create_server(("127.0.0.1", port)), machine("--machine_rank", 0) as main:
        assert "in use by another program" in finish(main)[2]


def test_a_job_that_is_suspended_as_a_whole_goes_on(machine):
    flags = ["--timeout", 1, "--join_timeout", 60, "--machine_rank"]
    with machine(*flags, 0, seconds=6) as main, machine(*flags, 1, seconds=6) as second:
        assert [job.stdout.readline() for job in (main, second)] == ["0\n", "1\n"]
        for number, seconds in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0)):
            main.send_signal(number), second.send_signal(number), time.sleep(seconds)
        assert [finish(main), finish(second)] == [(0, "", "")] * 2


def test_another_run_of_the_script_does_not_join_an_open_job(machine):
    flags = ["--num_machines", "1:2", "--last_call_timeout", 0]
    with machine(*flags, seconds=600) as main:
        assert main.stdout.readline() == "0\n"
        with machine(*flags, seconds=601) as other:
            status, _, errors = finish(other)
        assert status == 2 and "give them one --rdzv_id" in errors and main.poll() is None


# Says where it is, and then runs the statement in its argument.
SCRIPT = """
    import os, signal, sys, time
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: exec(os.environ.get("ON_SIGTERM", "sys.exit()")))
    os.write(1, b"%d of attempt %d\\n" % (rank, attempt))
    exec(sys.argv[1])
"""


@pytest.fixture
def scripted(port, tmp_path):
    address, script = ["--main_process_ip", "127.0.0.1", "--main_process_port", port], write_script(tmp_path, SCRIPT)
    return lambda statement, *flags: launching(*address, *flags, script, statement)


@pytest.mark.parametrize(
    ("number", "statement"), [(signal.SIGUSR1, "time.sleep(2)"), (signal.SIGTERM, "time.sleep(4 * (1 - rank))")]
)
def test_a_job_that_finishes_is_not_run_again(scripted, port, number, statement):
    with scripted(statement, "--num_machines", "1:2") as main:
        wait_until(lambda: connect(port)).close()
        with scripted(statement, "--num_machines", "1:2") as second:
            assert second.stdout.readline() == "1 of attempt 0\n"
            time.sleep(1)
            second.send_signal(number)
            assert [finish(second), finish(main)] == [(0, "", ""), (0, "0 of attempt 0\n", "")]


def test_a_warning_that_an_earlier_attempt_ignored_sends_no_machine_away(scripted, monkeypatch, tmp_path):
    saved = repr(str(tmp_path / "saved"))
    heed = f"from paceline.runtime.lifeline import tell; tell('heeded'); os.mkdir({saved})"
    monkeypatch.setenv("ON_SIGTERM", f"if attempt: {heed}\nsys.exit()")
    job = [f"while not os.path.exists({saved}): time.sleep(0.02)", "--num_machines", "1:2", "--last_call_timeout", 0]
    with scripted(*job) as main:
        assert main.stdout.readline() == "0 of attempt 0\n"
        main.send_signal(signal.SIGUSR1)
        with scripted(*job) as second:
            assert second.stdout.readline() == "1 of attempt 1\n"
            second.terminate()
            assert finish(second)[0] == 0
        assert finish(main)[:2] == (0, "0 of attempt 1\n0 of attempt 2\n")


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_job_that_one_machine_has_left_is_no_success(scripted, restarts):
    job = ["time.sleep((600 if rank else 2) * (attempt == 0))", "--num_machines", 2, "--max_restarts", restarts]
    with scripted(*job, "--machine_rank", 0) as main:
        with scripted(*job, "--machine_rank", 1) as second:
            second.stdout.readline()
            second.terminate()
            assert finish(second)[0] == 0
        if restarts:
            with scripted(*job, "--machine_rank", 1) as third:
                assert finish(third) == (0, "1 of attempt 1\n", "")
        status, _, errors = finish(main)
    assert status == (0 if restarts else 143) and "was told to stop" in errors


def test_a_save_that_fails_before_the_job_grows_is_reported(scripted, monkeypatch):
    monkeypatch.setenv("ON_SIGTERM", "raise OSError('disk full')")
    job = ["time.sleep(600 * (attempt == 0))", "--num_machines", "1:2", "--last_call_timeout", 0]
    with scripted(*job) as main:
        main.stdout.readline()
        with scripted(*job) as second:
            assert finish(second)[0] == 0
        assert finish(main)[2].endswith("OSError: disk full\npaceline: starting again on 2 machines.\n")

import os
import signal
import time

import pytest

from support import faulty_ranks as programs
from support.jobs import Launcher, wait_until
from support.training import write_footage

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="The ranks are forked.")


@pytest.fixture(scope="module")
def launcher():
    launcher = Launcher(programs)
    yield launcher
    launcher.close()


@pytest.fixture
def folder(tmp_path):
    write_footage(tmp_path / "footage")
    return tmp_path


def last_words(job, rank):
    """The one line with which a rank of a command ended."""
    assert job.status(rank) == 1
    output = job.output(rank)
    assert "Traceback" not in output and "gloo" not in output, output
    (line,) = [line for line in output.splitlines() if line.startswith("reelfeed: ")]
    assert line.endswith("Start the job again, on any number of ranks: finished work is kept.")
    return line


@pytest.mark.parametrize(
    ("is_interrupt", "status", "own_words", "cause"),
    [(False, 1, "The disk is full.", "The disk is full"), (True, 130, "Interrupted.", "KeyboardInterrupt")],
)
def test_a_command_that_fails_on_one_rank_cleans_up_and_ends_on_all(
    launcher, folder, is_interrupt, status, own_words, cause
):
    with launcher.job(folder, 2, programs.failing_command, is_interrupt, silence_seconds=150) as job:
        assert job.status(1) == status
        assert f"reelfeed: {own_words}" in job.output(1) and "still in the buffer" in job.output(1)
        assert f"rank 1 failed ({cause})" in last_words(job, 0)
    assert not list((folder / "cache" / "leases").iterdir())


@pytest.mark.parametrize("call", ["scan", "encode", "train"])
def test_a_script_that_dies_of_an_exception_ends_on_all_ranks(launcher, folder, call):
    with launcher.job(folder, 2, programs.failing_script, call) as job:
        assert [job.status(0), job.status(1)] == [1, 1]
        assert job.output(1).rstrip().endswith("ZeroDivisionError: a bug")
        assert "rank 1 failed (ZeroDivisionError: a bug)" in job.output(0) and "gloo" not in job.output(0)


def test_a_script_that_catches_the_error_or_calls_main_goes_on(launcher, folder):
    with launcher.job(folder, 2, programs.catching_script, silence_seconds=300) as job:
        for rank in range(2):
            assert job.status(rank) == 0
            assert f"caught: Disk {rank} is gone.\nreelfeed: Disk {rank} is gone.\nstatus: 1\n" in job.output(
                rank
            )


@pytest.mark.parametrize(
    ("program", "timeout", "ending"),
    [
        (programs.script_with_its_own_group, "0:01:17", ""),
        (programs.script_without_a_group, "0:30:00", "destroyed\n"),
    ],
)
def test_the_default_group_serves_the_scripts_own_loop(launcher, folder, program, timeout, ending):
    with launcher.job(folder, 2, program) as job:
        assert [job.status(0), job.status(1)] == [0, 0]
        assert f"sum: 2 timeout: {timeout} " in job.output(1) and "heartbeat" not in job.output(1)
        assert job.output(1).endswith(f"]\n{ending}")


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [(3, []), (2, ["--sharding", "full"]), (2, ["--sequence-ranks", "2"])],
    ids=["DDP", "FSDP2", "Ulysses"],
)
def test_all_peers_name_a_killed_rank(launcher, tmp_path, world_size, flags):
    program = programs.training_with_a_lost_rank
    with launcher.job(tmp_path, world_size, program, 1, signal.SIGKILL, flags, silence_seconds=60) as job:
        for rank in set(range(world_size)) - {1}:
            assert "rank 1 gave no sign of life" in last_words(job, rank)


def test_the_sigterm_that_follows_a_death_does_not_silence_the_peers(launcher, tmp_path):
    program = programs.training_with_a_lost_rank
    with launcher.job(tmp_path, 2, program, 1, signal.SIGKILL, [], silence_seconds=120) as job:
        assert job.status(1) == -signal.SIGKILL
        time.sleep(0.5)
        job.send_signal(signal.SIGTERM, 0)
        assert "rank 1 gave no sign of life" in last_words(job, 0)


def test_all_peers_name_a_frozen_rank(launcher, tmp_path):
    program = programs.training_with_a_lost_rank
    with launcher.job(tmp_path, 3, program, 2, signal.SIGSTOP, [], silence_seconds=3) as job:
        for rank in (0, 1):
            assert "rank 2 gave no sign of life for 3 s" in last_words(job, rank)


def test_sigterm_cuts_the_wait_for_a_frozen_rank_short(launcher, tmp_path):
    with launcher.job(tmp_path, 3, programs.training_with_a_lost_rank, 2, signal.SIGSTOP, []) as job:
        wait_until((tmp_path / "lost").exists)
        job.send_signal(signal.SIGTERM, 0)  # It is rank 1 that reads the heartbeat of rank 2.
        for rank in (0, 1):
            line = last_words(job, rank)
            assert "rank 2 gave no sign of life" in line and "for 30 s" not in line


def test_a_frozen_store_is_noticed_too(launcher, tmp_path):
    program = programs.training_with_a_lost_rank
    with launcher.job(tmp_path, 2, program, 0, signal.SIGSTOP, [], silence_seconds=3, has_agent=False) as job:
        assert "the job's store, usually on rank 0's machine, gave no sign" in last_words(job, 1)


def test_a_rank_that_is_busy_on_its_own_gets_an_error_that_it_can_catch(launcher, tmp_path):
    with launcher.job(tmp_path, 2, programs.busy_while_a_rank_dies, silence_seconds=1) as job:
        assert job.status(0) == 0
        assert "caught: Another rank stopped: rank 1 gave no sign of life" in job.output(0)


def test_a_rank_may_be_late_hold_the_gil_and_end_last(launcher, tmp_path):
    with launcher.job(tmp_path, 2, programs.uneven_ranks, 1.5, silence_seconds=1.5) as job:
        assert [job.status(0), job.status(1)] == [0, 0], job.output(0)


def test_a_job_may_be_suspended_as_a_whole(launcher, tmp_path):
    with launcher.job(tmp_path, 2, programs.waiting_for_a_file, silence_seconds=1.5) as job:
        wait_until(lambda: all("waiting" in job.output(rank) for rank in range(2)))
        job.send_signal(signal.SIGSTOP)
        time.sleep(2)
        for rank in range(2):
            job.send_signal(signal.SIGCONT, rank)
            time.sleep(0.4)
        (tmp_path / "go").touch()
        assert [job.status(0), job.status(1)] == [0, 0], job.output(0)


def test_a_rank_that_answered_after_sigterm_has_the_full_time_for_its_checkpoint(launcher, tmp_path):
    with launcher.job(tmp_path, 2, programs.waiting_for_a_file, 2.5) as job:
        wait_until(lambda: all("waiting" in job.output(rank) for rank in range(2)))
        job.send_signal(signal.SIGTERM)
        time.sleep(1)
        (tmp_path / "go").touch()
        assert [job.status(0), job.status(1)] == [0, 0], job.output(0)


def test_a_time_that_cannot_work_is_refused(launcher, folder):
    with launcher.job(folder, 2, programs.script_without_a_group, silence_seconds="5m") as job:
        assert job.status(0) == 1
        assert "REELFEED_SILENCE_SECONDS is '5m'. Set it to a number" in job.output(0)


def test_a_second_thread_gathers_on_a_group_of_its_own(launcher, tmp_path):
    with launcher.job(tmp_path, 2, programs.gathering_on_two_threads) as job:
        assert job.status(0) == 0
        assert "thread: [b't0', b't1']\nmain: [b'm0', b'm1']" in job.output(0)


def test_slow_work_on_one_rank_does_not_count_against_the_default_groups_timeout(launcher, tmp_path):
    with launcher.job(tmp_path, 2, programs.training_with_a_slow_rank, 1.5) as job:
        assert [job.status(0), job.status(1)] == [0, 0], job.output(1)
        slow = {line for line in job.output(0).splitlines() if line.startswith("slow:")}
        assert len(slow) == 4


def test_a_rank_that_never_arrives_is_named(launcher, folder):
    with launcher.job(folder, 2, programs.absent_rank) as job:
        assert [job.status(0), job.status(1)] == [1, 1]
        assert "these ranks have not arrived: 1." in job.output(0) and "Traceback" not in job.output(0)


def test_a_script_that_calls_exit_ends_with_its_own_status(launcher, folder):
    with launcher.job(folder, 2, programs.exiting_script) as job:
        assert [job.status(0), job.status(1)] == [3, 3]

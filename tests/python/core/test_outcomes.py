"""No failure goes unreported when a rank leaves or exits, and none is reported twice."""

import signal
import subprocess
import sys
import textwrap
from array import array

import numpy as np
import pytest

import gradbus
from gradbus import _views
from harness import eventually, join_here, run

pytestmark = pytest.mark.usefixtures("daemon")

PROLOGUE = """
import gc, multiprocessing, select, sys, gradbus
from array import array
def join(): return gradbus.connect().join(sys.argv[1], 0, 2)
def submit(group): return group.all_reduce(array("f", [1] * 1_000_000))
def ended(fence): select.select([fence], [], [])
"""


def start_rank(*command):
    """Starts rank 0 of a group, and returns it with rank 1."""
    ticket = gradbus.connect().ticket()
    process = subprocess.Popen([*command, ticket], stderr=subprocess.PIPE, text=True)
    return process, gradbus.connect().join(ticket, 1, 2)


def start_script(script):
    return start_rank(sys.executable, "-c", PROLOGUE + textwrap.dedent(script))


def disagree(group):
    with pytest.raises(gradbus.MismatchError):
        group.all_reduce(array("f", [1])).wait()


def mismatched():
    first, second = join_here()
    fence = first.all_reduce(array("f", [1, 2]))
    disagree(second)
    eventually(fence._is_finished)
    return first, second, fence


@pytest.mark.parametrize("wait", [True, False])
def test_leaving_raises_an_unreported_failure_once(wait):
    first, second, _ = mismatched()
    with pytest.raises(gradbus.MismatchError):
        first.leave(wait=wait)
    first.leave()
    second.leave()


def test_a_with_block_raises_it_unless_it_has_an_exception_of_its_own():
    with pytest.raises(gradbus.MismatchError), mismatched()[0]:
        pass
    with pytest.raises(gradbus.MismatchError), mismatched()[0]:
        sys.exit(0)
    with pytest.raises(KeyError), mismatched()[0]:
        raise KeyError


def test_a_refused_call_does_not_count_as_hearing_of_a_later_failure():
    first, second = join_here()
    data = np.ones(4)
    with pytest.raises(gradbus.InvalidArgumentError):
        first.all_reduce(data[:3], data[1:])
    first.all_reduce(data)
    disagree(second)
    with pytest.raises(gradbus.MismatchError):
        first.leave()


@pytest.mark.parametrize("fails_again", [False, True])
def test_a_rejoin_settles_only_the_failures_before_it(fails_again):
    process, peer = start_script(f"""
        group = join()
        ended(submit(group))
        group.rejoin()
        submit(group)
        if {fails_again}: submit(group)
    """)
    disagree(peer)
    peer.rejoin()
    peer.all_reduce(np.ones(1_000_000, "f")).wait()
    if fails_again:
        disagree(peer)
    process.communicate()
    assert process.returncode == (70 if fails_again else 0)


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("group = join(); ended(submit(group))", 70),
        ("group = join(); submit(group)", 70),
        ("ended(submit(join())); gc.collect()", 70),
        ("submit(join()); gc.collect()", 70),
        ("group = join(); ended(submit(group)); sys.exit(3)", 3),
        ("try: submit(join()).wait()\nexcept gradbus.MismatchError: pass", 0),
        ("try:\n with join() as g: ended(submit(g)); raise KeyError\nexcept KeyError: pass", 70),
        (
            "def main(): global group; group = join(); submit(group)\n"
            "child = multiprocessing.get_context('fork').Process(target=main)\n"
            "child.start(); child.join(); sys.exit(child.exitcode)",
            70,
        ),
    ],
)
def test_the_exit_code_tells_of_an_unreported_failure(script, code):
    process, peer = start_script(script)
    disagree(peer)
    errors = process.communicate()[1]
    assert (process.returncode, "disagree" in errors) == (code, code == 70), errors


def test_a_wait_that_timed_out_does_not_excuse_later_operations():
    process, _peer = start_script("""
        group = join()
        try: submit(group).wait(0.01)
        except TimeoutError: submit(group)
    """)
    assert "unfinished operation" in process.communicate()[1]
    assert process.returncode == 70


def test_an_exit_copies_a_strided_result_back_even_after_an_error_in_a_console(folder):
    process, peer = start_script(f"""
        import code, numpy
        code.InteractiveInterpreter().runsource("1 / 0")
        data = numpy.memmap("{folder}/data", "f", "w+", shape=4)
        data[:] = 1
        group = join()
        group.all_reduce(data[::2])
        print("submitted", file=sys.stderr)
    """)
    assert "submitted\n" in process.stderr
    peer.all_reduce(np.ones(2, "f")).wait()
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert np.fromfile(folder / "data", "f").tolist() == [2, 1, 2, 1]


def test_the_world_can_be_joined_again_after_a_with_block():
    for _ in range(2):
        with gradbus.world() as group:
            assert group.barrier().result().nonfinite_count == 0


def test_an_orderly_exit_waits_for_its_operations():
    process, peer = start_script("""
        import os
        class Last:
            def __del__(self, write=os.write): write(2, b"Python has ended\\n")
        last, group = Last(), join()
        submit(group)
    """)
    assert process.stderr.readline() == "Python has ended\n"
    data = np.ones(1_000_000, "f")
    peer.all_reduce(data).wait()
    assert (data == 2).all()
    assert (process.communicate()[1], process.returncode) == ("", 0)


@pytest.mark.parametrize(
    ("ending", "code"),
    [("sys.exit(3)", 3), ("group.leave(wait=False)", 0), ("fence._handle.wait(2, 0.01)", 0)],
)
def test_an_exit_does_not_wait_for_what_the_program_has_given_up(ending, code):
    process, _peer = start_script(f"group = join(); fence = submit(group); {ending}")
    assert (process.communicate()[1], process.returncode) == ("", code)


def test_ctrl_c_ends_the_wait_at_exit():
    process, _peer = start_script("""
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        class Last:
            def __del__(self, write=os.write): write(2, b"\\n")
        last, group = Last(), join()
        submit(group)
    """)
    process.stderr.readline()
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == -signal.SIGINT


def test_an_interrupted_copy_back_is_made_again():
    def interrupt(*_):
        raise KeyboardInterrupt

    (group,) = join_here(1)
    data = np.ones((3, 4))
    fence = group.all_reduce(data.T, scale=2.0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(_views._StridedView, "unpack", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fence.wait()
    fence.wait()
    assert (data == 2).all()


C_RANK = r"""
#include <gradbus.h>
#include <poll.h>
int main(int argc, char** argv) {
  static float data[2];
  gradbus_client* client; gradbus_group* group; gradbus_fence fence;
  gradbus_group_options options = GRADBUS_GROUP_OPTIONS_INIT;
  options.ticket = argv[1], options.world_size = 2;
  if (gradbus_connect(NULL, &client) || gradbus_join(client, &options, &group)) return 1;
  if (gradbus_all_reduce(group, data, data, 2, GRADBUS_FLOAT32, GRADBUS_SUM, &fence)) return 1;
  struct pollfd ended = {.events = POLLIN};
  if (gradbus_fence_fd(group, fence, &ended.fd)) return 1;
  ENDING;
  return 0;
}
"""


@pytest.mark.parametrize(
    ("ending", "fails", "code"),
    [
        ("poll(&ended, 1, -1)", True, 70),
        ("poll(&ended, 1, -1); gradbus_leave(group)", True, 70),
        ("poll(&ended, 1, -1); gradbus_disconnect(client)", True, 70),
        ("gradbus_wait(group, fence, GRADBUS_FOREVER); gradbus_disconnect(client)", True, 0),
        ("return gradbus_finish(group, GRADBUS_FOREVER) != GRADBUS_MISMATCH", True, 0),
        ("", False, 70),
        ("gradbus_leave(group)", False, 0),
    ],
)
def test_a_c_program_learns_of_a_failure_or_exits_with_an_error(folder, ending, fails, code):
    source = C_RANK.replace("ENDING", ending)
    build = run("cc", "-xc", "-", "-lgradbus", "-o", folder / "rank", input=source)
    assert build.returncode == 0, build.stderr
    process, peer = start_rank(folder / "rank")
    if fails:
        disagree(peer)
    errors = process.communicate()[1]
    assert (process.returncode, bool(errors)) == (code, bool(code)), errors

"""Closing, dropping, Ctrl-C, forks and exits: none may hang or leak."""

import gc
import itertools
import multiprocessing
import re
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import tiny
from support.tiny import exact

import forerun
from forerun import ForerunError
from forerun.loading.load import load_pairs
from forerun.loading.progress import Progress
from forerun.settings.load import LoadOptions

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SHORT = {"max_tokens": 4, "logprobs": True, "draft_tokens": 2}


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("endless"), max_position_embeddings=10**6)


@pytest.fixture(scope="module")
def expected(target):
    return exact(forerun.load(target, threads=1).generate("hi", **SHORT))


def gated(target):
    """A model whose loop stops in each round until `go` is set, and counts its rounds."""
    go, rounds = threading.Event(), []

    def guess(ids):
        rounds.append(go.wait(10))
        return []

    return forerun.load(target, draft=guess), go, rounds


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_stream_that_is_closed_or_dropped_stops_its_request(target, how):
    model, go, rounds = gated(target)
    stream = model.stream("hi")
    next(stream)
    if how == "closed":
        stream.close()
        assert list(stream) == []
        assert len(stream.reply.token_ids) == 1
    del stream
    go.set()
    model.generate("other", max_tokens=50, speculate=False)
    assert len(rounds) <= 1


def test_closing_the_model_ends_its_streams_and_refuses_calls(target):
    model, go, _ = gated(target)
    stream = model.stream("hi")
    threading.Timer(0.2, go.set).start()
    model.close()
    model.close()
    with pytest.raises(ForerunError, match="closed"):
        list(stream)
    with pytest.raises(ForerunError, match="closed"):
        model.generate("hi")


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_the_weights_go_without_waiting_for_the_collector(target, how):
    gc.disable()
    try:
        model = forerun.load(target, draft="quantized")
        engine = weakref.ref(model._frontend.engine)
        model.generate("hi", max_tokens=5)
        if how == "closed":
            model.close()
        else:
            del model
        assert engine() is None
    finally:
        gc.enable()


def test_a_draft_function_that_exits_or_calls_its_own_model_hangs_nothing(target):
    with pytest.raises(SystemExit):
        forerun.load(target, draft=lambda ids: sys.exit()).generate("hi")
    model = forerun.load(target, draft=lambda ids: model.generate(ids, max_tokens=1).token_ids)
    with pytest.raises(ForerunError, match="cannot call the model"):
        model.generate("hi")


def test_a_stream_does_not_keep_a_closed_models_weights(target):
    model = forerun.load(target)
    engine, stream = weakref.ref(model._frontend.engine), model.stream("hi")
    next(stream)
    model.close()
    assert engine() is None


def test_a_stream_that_has_ended_does_not_keep_a_dropped_models_weights(target):
    model = forerun.load(target)
    engine, stream = weakref.ref(model._frontend.engine), model.stream("hi", max_tokens=2)
    del model
    assert len(list(stream)) == 2
    assert engine() is None


def test_closing_wakes_the_callers_in_other_threads(endless):
    model = forerun.load(endless, threads=2)
    streams = [model.stream(prompt) for prompt in ("hi", "a long prompt " * 500)]
    next(streams[0])
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(list, stream) for stream in streams]
        model.close()
        assert all("closed before" in str(reader.exception(60)) for reader in readers)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_fault_of_the_loop_itself_leaves_nobody_waiting(target):
    model = forerun.load(target)
    loop = model._frontend._runner.loop

    def fail(cancel):
        del loop.step
        raise MemoryError

    loop.step = fail
    with ThreadPoolExecutor(1) as pool:
        assert "load it again" in str(pool.submit(model.generate, "hi").exception(60))
    model.close()


def held():
    """This process's threads, descriptors, mappings and megabytes of addresses."""
    own = Path("/proc/self")
    size = int(re.search(r"VmSize:\s+(\d+)", (own / "status").read_text())[1]) // 1024
    counts = [len(list((own / name).iterdir())) for name in ("task", "fd")]
    return *counts, (own / "maps").read_text().count("\n"), size


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_many_loads_leave_nothing_behind(target, how):
    def use():
        model = forerun.load(target, draft="quantized", threads=3)
        model.generate("hi", **SHORT)
        stream = model.stream("hi")
        if how == "closed":
            model.close()
            return model, stream
        return None

    use()
    before = held()
    kept = [use() for _ in range(12)]
    threads, descriptors, mappings, megabytes = (
        now - first for first, now in zip(before, held(), strict=True)
    )
    assert max(threads, descriptors, mappings) < len(kept)
    assert megabytes < 100 * len(kept)  # a model's weights lie in a block of 256 MB


def test_a_program_can_exit_in_mid_reply_and_never_imports_torch(endless):
    code = """
import sys, forerun
read, unread = (forerun.load(sys.argv[1]).stream(prompt) for prompt in ("hi", "a long prompt " * 2000))
next(read)
print("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code, endless], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")


def interrupt_at(count):
    """Raises Ctrl-C at one of the places in a call where Python looks for signals."""
    places = itertools.count()

    def profile(frame, event, argument):
        ours = Path(frame.f_code.co_filename).name in ("model.py", "stream.py", "handle.py", "runner.py")
        waits = frame.f_code is threading.Event.wait.__code__ and event == "call"
        if event == "c_call" and frame.f_code.co_name == "wait_for_any" and argument.__name__ == "get":
            raise KeyboardInterrupt("waiting")  # for a reply that never ends
        if (waits or (ours and event in ("call", "c_return"))) and next(places) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)


def test_ctrl_c_anywhere_in_a_call_cancels_it_and_leaves_the_model_sound(endless, expected):
    model, places = forerun.load(endless, threads=1), set()
    for count in itertools.count():
        interrupt_at(count)
        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps it
            model.generate("hi")
        places |= {entry.name for entry in kept.traceback}
        assert exact(model.generate("hi", **SHORT)) == expected
        assert not model._frontend._runner.loop.scheduler.busy
        model._frontend._runner._thread.join()
        if kept.value.args == ("waiting",):
            break
    assert places >= {"submit", "wait", "wait_for_any"}


def test_ctrl_c_cancels_a_stream_that_waits_for_a_long_prompt(endless, expected):
    model = forerun.load(endless, threads=2)
    stream = model.stream([1] * 50_000)
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert exact(model.generate("hi", **SHORT)) == expected
    assert not model._frontend._runner.loop.scheduler.busy


@pytest.mark.parametrize("matrices", [1, 20], ids=["the target", "its drafter"])
def test_ctrl_c_during_a_load_ends_it_and_the_next_load_works(target, expected, matrices):
    packed = itertools.count(1)

    def advance(done):
        if next(packed) == matrices:
            raise KeyboardInterrupt

    progress = Progress(task=lambda description, total: advance)
    with pytest.raises(KeyboardInterrupt):
        load_pairs(LoadOptions(target, threads=2), ["quantized"], progress)
    assert exact(forerun.load(target, draft="quantized").generate("hi", **SHORT)) == expected


def in_a_fork(work):
    """Its exit status, which is 1 if `work` raises, and None if it hangs."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize("prompt", [[1], [1] * 50_000], ids=["a reply", "a long prompt"])
def test_both_processes_go_on_after_a_fork_in_the_middle_of(endless, expected, prompt):
    model = forerun.load(endless, draft="quantized", threads=2)
    stream = model.stream(prompt, draft_tokens=3)

    def goes_on():
        assert exact(model.generate("hi", **SHORT)) == expected

    def child():
        goes_on()
        assert not model._frontend._runner.loop.scheduler.busy
        with pytest.raises(ForerunError, match="before the process forked"):
            next(stream)
        model.close()

    for _ in range(4):
        goes_on()
        assert in_a_fork(child) == 0
    assert model._frontend.load.running == 1
    model.close()


def test_a_fork_while_the_loops_thread_holds_its_lock_hangs_nothing(target):
    model = forerun.load(target)
    with ThreadPoolExecutor(1) as other:
        other.submit(model._frontend._runner._lock.acquire).result()
        status = in_a_fork(lambda: model.generate("hi", max_tokens=2))
        other.submit(model._frontend._runner._lock.release)
    assert status == 0


def test_a_pass_that_ends_while_python_exits_aborts_nothing(endless):
    """A second Ctrl-C ends the wait for that pass."""
    code = """
import sys, time, forerun

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

model, sys.slow = forerun.load(sys.argv[1], threads=1), Slow()
sys.setswitchinterval(10)  # so this thread goes on only while the other is in a pass
stream = model.stream([1] * 20_000)
model._stop.detach(), stream._cancel.detach()
time.sleep(0.05)
"""
    done = subprocess.run([sys.executable, "-c", code, endless], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")

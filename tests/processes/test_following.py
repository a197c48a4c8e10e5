"""--children. Children that need no model report through `stream`, which is quick to import."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.charts import until
from support.kernel import Kernel
from support.models import counts, prompts, tiny
from support.programs import started, torchrun
from support.tools import clean_environment, free_port

from llmprof_magic import LLMProfError, Profiler, benchmark, load, recover, span
from llmprof_magic.render.charts.timeline import timeline_of

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="They fork, and send signals."),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
STREAMS = "from support.streams import streamed\n"


def lanes(profile):
    lane = timeline_of(profile._data, 500).plots[0]
    return [box.text for box in lane.boxes if box.text and box.text == box.label and not box.alpha]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_pool_that_is_terminated_has_all_its_requests_and_spans(method, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", clean_environment(tmp_path)["PYTHONPATH"])
    code = (
        "import multiprocessing, sys\nfrom llmprof_magic import Profiler, span\n"
        f"{STREAMS}with Profiler(children=True) as profiler, span('all'):\n"
        f"    with multiprocessing.get_context({method!r}).Pool(2) as pool:\n"
        "        pool.map(streamed, range(1, 41), chunksize=1)\n"
        "profiler.result.save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "run.json"], check=True)
    result = load(tmp_path / "run.json")
    requests, spans = result.requests, result.spans
    assert sorted(requests.output_tokens) == [*range(1, 41)]
    assert set(requests.span) == {"answer"}
    assert list(spans[spans.name == "all"].output_tokens) == [820]
    assert sorted(spans[spans.name == "answer"].output_tokens) == [*range(1, 41)]
    by_pid = result.processes.set_index("pid").output_tokens
    assert dict(requests.groupby("pid").output_tokens.sum()) == dict(by_pid[by_pid > 0])
    assert 0 < requests.start_s.min() < requests.start_s.max() < result.summary["wall_s"]
    assert not {"child_died", "fault"} & {*result.note_codes}


def generate_in_a_fork(model, rank, length):
    def work():
        torch.set_num_threads(1)
        if rank is not None:
            os.environ["RANK"] = str(rank)
        with span("work"):
            model.generate(**prompts(length), max_new_tokens=6)

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    return child


@pytest.mark.parametrize(
    ("ranks", "lengths", "tokens"),
    [((0, 1), (4, 4), 6), ((0, 1), (4, 5), 12), ((None, None), (4, 4), 12)],
    ids=["one answer", "two prompts", "no ranks"],
)
def test_only_ranks_that_compute_one_answer_count_it_once(ranks, lengths, tokens):
    model = tiny()
    with Profiler(children=True, keep_text=False) as profiler:
        children = [generate_in_a_fork(model, *each) for each in zip(ranks, lengths, strict=True)]
        for child in children:
            child.join()
    result = pickle.loads(pickle.dumps(profiler.result))
    assert [child.exitcode for child in children] == [0, 0]
    assert result.summary["output_tokens"] == result.models.output_tokens[0] == tokens
    assert ("ranks_same_answer" in result.note_codes) == (tokens == 6)
    assert set(result.requests.pid) == {child.pid for child in children}
    rows = result.processes.set_index("pid").loc[[child.pid for child in children]]
    assert list(rows.output_tokens) == list(result.spans.output_tokens) == [6, 6]
    names = [f"pid {child.pid}" for child in children] if ranks[0] is None else ["rank 0", "rank 1"]
    assert set(lanes(result)) == set(names)
    assert all(call.answer_id is None for call in result._data.calls + result._data.copies)
    assert all(call.requests[0].token_ids is None for call in result._data.calls)
    assert result.memory["kv_cache_bytes"] is None
    with pytest.raises(LLMProfError, match="child process"):
        result.forecast(2, 8, 8)


@pytest.mark.slow
def test_the_parents_own_requests_and_repeats_join_those_of_its_children():
    model = tiny()

    def both():
        model.generate(**prompts(3), max_new_tokens=2)
        generate_in_a_fork(model, None, 7).join()

    result = benchmark(both, repeat=2, warmup=1, children=True)
    assert counts(result) == [(3, 2), (7, 6)] * 2
    assert list(result.runs.output_tokens) == [8, 8]
    assert list(result.processes.query("output_tokens > 0").output_tokens) == [4, 6, 6]
    assert len(result.models) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("own_rank", "ranks"), [(None, (0, 1, 0, 1)), ("0", (0, 0))])
def test_later_jobs_and_children_that_inherit_a_rank_are_no_copies(monkeypatch, own_rank, ranks):
    model = tiny()
    if own_rank:
        monkeypatch.setenv("RANK", own_rank)
    with Profiler(children=True) as profiler:
        for rank in ranks:
            generate_in_a_fork(model, rank, 4).join()
    assert profiler.result.summary["output_tokens"] == 2 * 6


@pytest.mark.slow
def test_a_child_may_close_its_descriptors_join_its_threads_and_wait_for_a_signal(tmp_path):
    code = f"""{STREAMS}import os, pickle, signal, sys, threading
streamed(1)
os.closerange(3, 256)
files = [open(f"{{sys.argv[1]}}/{{number}}.txt", "w") for number in range(8)]
streamed(2)
for thread in set(threading.enumerate()) - {{threading.current_thread()}}:
    thread.join()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
signal.sigwait([signal.SIGTERM])
for file in files:
    print("mine", file=file, flush=True)
pickle.loads(pickle.dumps(os._exit))(5)
"""
    with Profiler(children=True) as profiler, started(tmp_path, code, tmp_path) as child:
        assert child.wait(60) == 5
    assert {file.read_text() for file in tmp_path.glob("*.txt")} == {"mine\n"}
    assert counts(profiler.result) == [(2, 1), (2, 2)]


@pytest.mark.slow
def test_an_older_child_at_work_and_requests_lost_to_a_kill_are_noted(tmp_path):
    older = "from support.loads import burn\nwhile not print(flush=True): input(); burn(0.1)"
    killed = f"{STREAMS}import os\nfor _ in range(2000): streamed(1)\nos.kill(os.getpid(), 9)"
    with started(tmp_path, older) as old:
        old.stdout.readline()
        with Profiler(children=True) as profiler:
            print(file=old.stdin, flush=True)
            old.stdout.readline()
            with started(tmp_path, killed) as child:
                child.wait()
    result = profiler.result
    assert "children_unfollowed" in result.note_codes
    assert len(result.requests) == 2000 or "child_died" in result.note_codes


@pytest.mark.slow
def test_a_loss_is_noted_even_if_one_slow_write_used_up_the_time_for_waiting(tmp_path):
    killed = (
        f"{STREAMS}import os, time\nfrom llmprof_magic.data.journal import JournalWriter\n"
        "write = JournalWriter.write\n"
        "JournalWriter.write = lambda *given: (time.sleep(0.5), write(*given))\n"
        "for _ in range(10): streamed(1)\nos.kill(os.getpid(), 9)"
    )
    with Profiler(children=True) as profiler, started(tmp_path, killed) as child:
        child.wait()
    assert 0 < len(profiler.result.requests) < 10
    assert "child_died" in profiler.result.note_codes


@pytest.mark.slow
def test_a_childs_output_status_and_start_up_code_are_as_without_the_option(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "queue.py").write_text("mine = True")
    code = (
        "import atexit, signal, sys, queue\natexit.register(print, 'bye')\n"
        "print(queue.mine, sys.path, sys.argv, 'numpy' in sys.modules, signal.getsignal(15))\n"
        "print('oh', file=sys.stderr)\nsys.exit(7)"
    )
    (tmp_path / "job").mkdir()
    (tmp_path / "queue.py").rename(tmp_path / "job" / "queue.py")
    (tmp_path / "job" / "job.py").write_text(code)

    def run():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-X", "dev", tmp_path / "job" / "job.py", "x"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    with Profiler(children=True) as profiler:
        followed = run()
    assert followed == run()
    assert (followed[0], followed[1].split()[0]) == (7, "customised")
    assert any(each.followed for each in profiler.result._data.processes)


def test_nothing_is_injected_without_the_option_or_after_the_run(tmp_path):
    code = (
        "import os, sys, threading\n"
        "while not print(len(sys._current_frames()) > 1, 'LLMPROF_CHILDREN' in os.environ,\n"
        "    'llmprof_magic' in sys.modules, type(os._exit).__name__, flush=True): input()"
    )
    plain = "False False False builtin_function_or_method\n"
    before = dict(os.environ)
    with Profiler(), started(tmp_path, code) as child:
        assert (child.stdout.readline(), dict(os.environ)) == (plain, before)
    with Profiler(children=True) as profiler, started(tmp_path, code) as child:
        assert child.stdout.readline() == "True True True function\n"
        folder = Path(os.environ["LLMPROF_CHILDREN"])
        profiler.stop()

        def state():
            print(file=child.stdin, flush=True)
            return child.stdout.readline()

        until(lambda: state() == "False False True builtin_function_or_method\n")
    assert (dict(os.environ), folder.exists()) == (before, False)


def test_a_child_that_is_killed_keeps_what_it_had_measured(tmp_path):
    code = f"{STREAMS}streamed(5)\nstreamed(10**6, pause_s=0.01)"
    with Profiler(children=True) as profiler, started(tmp_path, code) as child:

        def is_under_way():
            recording, unfinished = profiler._session.snapshot()
            return recording.calls and any(call.step_ends_s for call in unfinished.calls)

        until(is_under_way)
        child.kill()
        child.wait()
    requests = profiler.result.requests
    assert list(requests.status) == ["ok", "interrupted"]
    assert requests.output_tokens[0] == 5
    assert requests.output_tokens[1] > 0
    assert "child_died" in profiler.result.note_codes


@pytest.mark.slow
def test_nested_profiles_both_follow_a_grandchild_and_one_without_site_is_named(tmp_path):
    inner_code = f"{STREAMS}streamed(3)"
    code = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {inner_code!r}])"
    with (
        Profiler(children=True) as outer,
        Profiler(children=True) as inner,
        started(tmp_path, code) as child,
    ):
        child.wait()
    assert counts(outer.result) == counts(inner.result) == [(2, 3)]
    busy = "import time\nwhile time.process_time() < 0.9: pass"
    with Profiler(children=True) as profiler:
        subprocess.run([sys.executable, "-S", "-c", busy], check=True)
    assert any("could not be followed" in note for note in profiler.result.notes)


@pytest.mark.slow
@pytest.mark.timing
def test_a_sweep_of_children_compares_their_memory_and_not_the_kernels(kernel):
    (kernel.folder / "take.py").write_text(
        "import sys, time\nfrom support.loads import burn\n"
        "held = b'x' * (int(sys.argv[1]) << 20)\nburn(0.7)"
    )
    cell = kernel.ok(f"%%llmprof both --sweep n=5,100\n!{sys.executable} take.py {{n}}")
    small, large = kernel.value("both.table.children_ram_peak_bytes.tolist()")
    assert large - small > 50 * 2**20
    assert "Children's peak RAM" in cell.cards[0]["text/plain"]
    assert "shared_process" not in kernel.value("both.note_codes")


def test_a_shell_line_of_a_cell_gets_its_childs_tokens(kernel):
    (kernel.folder / "job.py").write_text(f"{STREAMS}streamed(9, pause_s=0.05)\nprint('done')")
    cell = kernel.ok(f"%%llmprof run --children\nx = 1\n!{sys.executable} job.py")
    assert cell.stream().split() == ["done"]
    assert kernel.value("run.lines.output_tokens.tolist()") == [0, 9]
    assert "a child process (python job.py)" in cell.cards[0]["text/plain"]


@pytest.mark.slow
def test_a_crashed_parents_journal_has_its_childrens_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMPROF_CACHE", str(tmp_path / "cache"))
    code = (
        f"import os, time\nfrom llmprof_magic import Profiler\n{STREAMS}"
        "Profiler(children=True).start()\nif not os.fork():\n    streamed(4)\n"
        "    print(os.environ['LLMPROF_CHILDREN'], flush=True)\n    input()\ntime.sleep(60)"
    )
    with started(tmp_path, code) as parent:
        folder = Path(parent.stdout.readline().strip())
        journals = (tmp_path / "cache").glob
        until(lambda: any(b'"output_tokens":4' in f.read_bytes() for f in journals("*.journal")))
        time.sleep(0.1)
        parent.send_signal(signal.SIGKILL)
        parent.wait()
        until(lambda: not folder.exists())
    (profile,) = recover()
    assert counts(profile) == [(2, 4)]
    assert list(profile.processes.output_tokens) == [0, 4]


RANKS = """
import torch, torch.distributed as distributed
from support.models import prompts, tiny
distributed.init_process_group("gloo")
model, rank = tiny(), distributed.get_rank()
model.generate(**prompts(5), max_new_tokens=4)
model.generate(**prompts(6 + rank), max_new_tokens=8 * (rank + 1))
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_torchrun_of_two_ranks(tmp_path):
    with Profiler(children=True) as profiler:
        torchrun(tmp_path, RANKS)
    result = profiler.result
    ranks = result.processes.dropna(subset="rank")
    assert list(zip(ranks["rank"], ranks.output_tokens, strict=True)) == [(0, 12), (1, 20)]
    assert result.summary["output_tokens"] == 4 + 8 + 16
    assert list(result.requests.copy_of.dropna()) == [ranks.pid.iloc[0]]
    assert set(lanes(result)) == {"rank 0", "rank 1"}
    assert "thread_oversubscription" not in [finding.code for finding in result.findings]


@pytest.mark.slow
def test_accelerates_notebook_launcher(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.ok(f"%load_ext llmprof_magic\nimport os, accelerate\n{STREAMS}")
        kernel.ok(
            "%%llmprof run --children\n"
            "accelerate.notebook_launcher(lambda: streamed(3 + int(os.environ['LOCAL_RANK'])),\n"
            f"    num_processes=2, use_port='{free_port()}')"
        )
        ranks = kernel.value("run.processes[['rank', 'output_tokens']].dropna().values.tolist()")
        assert ranks == [[0, 3], [1, 4]]
        assert "ranks_added" in kernel.value("run.note_codes")  # A stream's prompt is not seen.

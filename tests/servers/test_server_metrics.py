"""--server-metrics, on scripted pages of vLLM and SGLang. test_llama_server.py has a real one."""

import base64
import contextlib
import http.server
import pickle
import threading
import time

import pytest
from support.charts import until
from support.tools import free_port

from llmprof_magic import OptionError, Profiler, load_test
from llmprof_magic.collect.sensors.server import ServerSensor
from llmprof_magic.collect.sensors.server.figures import Figures
from llmprof_magic.render.charts.timeline import timeline_of


def vllm(running=0, waiting=0, cache=0.0, hits=0, queries=0, preemptions=0):
    labels = '{engine="0",model_name="a \\"b\\" {c}"}'
    values = {
        "num_requests_running": running,
        "num_requests_waiting": waiting,
        "num_requests_waiting_by_reason": 99,
        "kv_cache_usage_perc": cache,
        "prefix_cache_hits_total": 500 + hits,
        "prefix_cache_hits_created": 1.7e9,
        "prefix_cache_queries_total": 9000 + queries,
        "num_preemptions_total": 3 + preemptions,
    }
    return "".join(f"# HELP vllm:{k} Text.\nvllm:{k}{labels} {v}\n" for k, v in values.items())


class Server(http.server.ThreadingHTTPServer):
    """`answer` is given each request's handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/metrics"
        self.asked, self.page, self.over = [], vllm(), threading.Event()
        self.answer = lambda handler: handler.send(self.page.encode())

    def show(self, page, readings=3):
        """Serve a page until it has been read so many times."""
        self.page, before = page, len(self.asked)
        until(lambda: len(self.asked) > before + readings)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        with contextlib.suppress(OSError):
            self.server.answer(self)

    def send(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(ServerSensor, "min_interval_s", 0.02)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def _patient(monkeypatch):
    """So that a busy machine does not make a healthy server look slow."""
    monkeypatch.setattr(ServerSensor, "patience_s", 30)


def findings_of(result):
    return {finding.code: finding.message for finding in result.findings}


@pytest.mark.usefixtures("_patient")
def test_a_full_cache_and_a_queue_are_drawn_and_named(server):
    with Profiler(server_metrics=server.url, interval=0.02) as profiler:
        server.show(vllm(4, 7, 0.99, hits=600, queries=1000, preemptions=2))
    result = pickle.loads(pickle.dumps(profiler.result))
    columns = ["server_running", "server_waiting", "server_kv_cache_pct"]
    assert [result._data.readings(name)[1].max() for name in columns] == [4, 7, 99]
    assert set(columns) <= set(result.samples)
    assert result.summary["server_prefix_hit_pct"] == 60
    assert result.summary["server_preemptions"] == 2
    found = findings_of(result)
    assert "up to 7 waited while 4 ran" in found["server_queueing"]
    assert "2 times" in found["kv_cache_full"]
    assert "60% of the prompt tokens" in found["prefix_cached"]
    assert {"server_requests", "server_cache"} <= {
        p.key for p in timeline_of(result._data, 99).plots
    }
    assert "server_metrics" not in result.note_codes


@pytest.mark.usefixtures("_patient")
def test_a_busy_server_with_no_queue_has_no_finding(server):
    with Profiler(server_metrics=server.url, interval=0.02) as profiler:
        server.show(vllm(30, 0, 0.97, hits=10, queries=1000))
    assert not {"server_queueing", "kv_cache_full", "prefix_cached"} & {
        *findings_of(profiler.result)
    }
    assert profiler.result.summary["server_preemptions"] == 0


@pytest.mark.usefixtures("_patient")
def test_a_load_test_names_the_load_at_which_the_server_queued(server):
    server.page = vllm(2, 5, 0.4)
    result = load_test(
        lambda: time.sleep(0.05), users=[1], duration=0.5, server_metrics=server.url, interval=0.02
    )
    assert "“users=1”: Requests queued in the server" in " ".join(repr(result).split())


def test_sglangs_engines_add_up_and_its_counters_may_appear_late_or_restart():
    def page(**totals):
        lines = [
            'sglang:num_running_reqs{dp_rank="0"} 2.0',
            'sglang_num_running_reqs{dp_rank="1"} 3',
        ]
        lines += ['sglang:token_usage{dp_rank="0"} 0.25', 'sglang:token_usage{dp_rank="1"} 0.5']
        lines += ["sglang:num_queue_reqs NaN", "other 1"]
        lines += [f"sglang:{name}_total {value} 1700000000" for name, value in totals.items()]
        return "\r\n".join(lines).encode()

    figures = Figures()
    pages = [page(prompt_tokens=100), page(prompt_tokens=150, cached_tokens=20)]
    pages += [page(prompt_tokens=30, cached_tokens=5)]
    rows = [row for each in pages for row in figures.rows_of(each)]
    assert [row["server_cached_tokens"] for row in rows] == [None, 0, 20, 25]
    assert [row["server_prompt_tokens"] for row in rows] == [0, 50, 50, 80]
    levels = {(r["server_running"], r["server_waiting"], r["server_kv_cache_pct"]) for r in rows}
    assert levels == {(5, None, 50)}


def test_llama_servers_count_of_prompt_tokens_leaves_out_the_cached_ones():
    page = "llamacpp:prompt_tokens_total {}\nllamacpp:prompt_tokens_cached_total {}\n".format
    figures = Figures()
    *_, last = (figures.rows_of(page(*each).encode())[0] for each in [(10, 10), (35, 85)])
    assert (last["server_cached_tokens"], last["server_prompt_tokens"]) == (75, 100)


def trickle(handler, start):
    handler.wfile.write(start)
    while not handler.server.over.wait(0.05):
        handler.wfile.write(b"x")


def endless(handler):
    handler.send(b"")
    while not handler.server.over.is_set():
        handler.wfile.write(b"# padding\n" * 100_000)


BAD_ANSWERS = {
    "silent": (lambda handler: handler.server.over.wait(), "too slow"),
    "slow headers": (lambda handler: trickle(handler, b"HTTP/1.1 200 OK\r\nX: "), "too slow"),
    "slow body": (lambda handler: trickle(handler, b"HTTP/1.1 200 OK\r\n\r\n"), "too slow"),
    "endless": (endless, "over 8 MiB"),
    "many series": (lambda handler: handler.send(vllm().encode() * 3000), "too many series"),
    "cut": (lambda handler: handler.send(vllm().encode(), Content_Length="9999"), "Incomplete"),
    "off": (lambda handler: handler.send(b"", 501), "needs --metrics"),
    "moved": (lambda handler: handler.send(b"", 302, Location="/elsewhere"), "redirect"),
    "a page": (lambda handler: handler.send(b"<html>\xff"), "none of the metrics"),
    "garbled": (lambda handler: handler.send(b"vllm:num_requests_running{a= x"), "format"),
}


@pytest.mark.timing
@pytest.mark.parametrize("kind", BAD_ANSWERS)
def test_a_bad_endpoint_costs_one_note(server, kind, request):
    server.answer, cause = BAD_ANSWERS[kind]
    if cause != "too slow":
        request.getfixturevalue("_patient")
    with Profiler() as plain:
        pass
    with Profiler(server_metrics=server.url) as profiler:
        until(lambda: server.asked)
    (note,) = profiler.result._data.coded_notes[len(plain.result._data.notes) :]
    assert note.code == "server_metrics"
    assert cause in note.message
    assert {path for path, _ in server.asked} == {"/metrics"}


def test_an_absent_server_costs_one_note_and_no_proxy_is_asked(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setattr(ServerSensor, "patience_s", 30)
    with Profiler(server_metrics=f"http://127.0.0.1:{free_port()}") as profiler:
        pass
    assert "nothing listens at that address" in " ".join(repr(profiler.result).split())
    assert (server.asked, profiler.result.summary["server_preemptions"]) == ([], None)


@pytest.mark.usefixtures("_patient")
@pytest.mark.parametrize(
    ("login", "header"),
    [
        ("me:hunter2", "Basic " + base64.b64encode(b"me:hunter2").decode()),
        (":hunter2", "Bearer hunter2"),
    ],
)
def test_credentials_are_sent_and_not_kept(server, login, header):
    url = f"http://{login}@127.0.0.1:{server.server_port}?key=hunter2"
    with Profiler(server_metrics=url, interval=60) as profiler:
        server.answer = lambda handler: handler.send(b"hunter2", 401)
    assert set(server.asked) == {("/metrics?key=hunter2", header)}
    assert "1 of 2 readings" in " ".join(profiler.result.notes)
    assert b"hunter2" not in pickle.dumps(profiler.result)


@pytest.mark.parametrize(
    "url",
    ["me:hunter2@localhost", "file:///hunter2", "http://", "http://a:hunter2", "http://a b", 80],
)
def test_a_wrong_address_is_refused_without_being_quoted(url):
    with pytest.raises(OptionError, match="an address like") as error:
        Profiler(server_metrics=url)
    assert "hunter2" not in str(error.value)

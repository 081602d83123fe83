"""Metrics, alerts, the dashboard, traces and logs."""

import itertools
import json
import math
import re
import shutil
import signal
import urllib.request
from datetime import datetime

import numpy as np
import pytest

import gradbus
from harness import ROOT, eventually, join_here, run, start_trace, status, sum_here

MONITORING = ROOT / "deploy/monitoring"
NAME = 'a\n"b"\\ \x1b[2J{}模型'


def promtool(*arguments, **options):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    outcome = run("promtool", *arguments, **options)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@pytest.fixture
def scrape(start_daemon):
    start_daemon("--metrics-address", "127.0.0.1:0")
    url = f"http://{status()['daemon']['metrics_address']}/metrics"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return lambda: direct.open(url).read().decode()


def value(text, name, label=""):
    (found,) = re.findall(rf"^gradbus_{name}(?:{{.*{label}.*}})? (\S+)$", text, re.MULTILINE)
    return float(found)


def test_metrics_count_what_happened(scrape):
    groups, failed = join_here(job_name=NAME), join_here(1)
    failed[0].abort("enough")
    sum_here(groups)
    sum_here(groups, values=(1.0, math.nan))
    early = groups[0].barrier()
    eventually(lambda: value(scrape(), "longest_wait_seconds") > 0.05)
    assert value(scrape(), "queued_operations") == 1
    groups[1].barrier().wait()
    early.wait()
    text = scrape()
    assert value(text, "operations_total", "all-reduce") == 2
    assert value(text, "bytes_total", "all-reduce") == value(text, "group_bytes_total") == 2048
    assert value(text, "operation_run_seconds_count", "all-reduce") == 2
    assert value(text, "operation_wait_seconds_sum", "barrier") > 0.05
    assert value(text, "rank_late_seconds_total", 'rank="1"') > 0.05
    assert value(text, "failures_total", "aborted") == 1
    assert [value(text, "rank_nonfinite_gradients_total", f'rank="{r}"') for r in (0, 1)] == [0, 1]
    assert "\x1b" not in text
    promtool("check", "metrics", input=text)


def test_series_are_bounded_and_go_with_their_groups(scrape):
    idle = len(scrape().splitlines())
    groups = [join_here(1, job_name=str(number))[0] for number in range(70)]
    text = scrape()
    assert text.count("\ngradbus_group_bytes_total{") == 64
    assert value(text, "unlisted_groups") == 6
    for group in groups:
        group.leave()
    eventually(lambda: len(scrape().splitlines()) == idle)


def test_alerts_fire_when_they_should():
    promtool("check", "rules", MONITORING / "alerts.yml")
    promtool("test", "rules", ROOT / "tests/python/core/alerts_test.yml")


def test_the_dashboard_the_alerts_and_the_docs_name_real_metrics(scrape, folder):
    groups = join_here()
    sum_here(groups)
    real = set(re.findall(r"# TYPE (gradbus_\w+)", scrape())) | {
        "gradbus_gpu_failed",
        "gradbus_gpu_mapped_bytes",
    }
    assert set(re.findall(r"`(gradbus_\w+)`", (ROOT / "docs/operating.md").read_text())) == real
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    used = re.findall(r"gradbus_\w+", str(queries) + (MONITORING / "alerts.yml").read_text())
    assert {name.removesuffix("_bucket") for name in used} <= real
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (folder / "rules").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", folder / "rules")


def test_a_taken_metrics_port_is_named(scrape, folder):
    taken = status()["daemon"]["metrics_address"]
    outcome = run("gradbusd", "--socket", folder / "other", "--metrics-address", taken)
    assert (outcome.returncode, "set metrics-address to a free port" in outcome.stderr) == (1, True)


def test_a_trace_has_each_operation_each_wait_and_each_failure(daemon, folder):
    groups, other = join_here(job_name=NAME), join_here()
    with start_trace(folder / "trace", "1", "--duration", "1h") as tracing:
        for _ in range(200):
            sum_here(groups)
            sum_here(other)
        early = groups[1].barrier()
        eventually(lambda: status()["jobs"][0]["groups"][0]["waiting_seconds"] > 0.05)
        groups[0].barrier().wait()
        early.wait()
        groups[0].abort(NAME)
        daemon.wait_for_log("abort")
        tracing.send_signal(signal.SIGINT)
    assert tracing.returncode == 0
    events = json.loads((folder / "trace").read_text())["traceEvents"]
    tracks = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}

    def slices(track):
        return [e for e in events if e["ph"] == "X" and e["tid"] == tracks[track]]

    run_through = slices("group world")
    assert [e["name"] for e in run_through] == ["all-reduce"] * 200 + ["barrier"]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(run_through))
    assert slices("group world, rank 1")[-1]["dur"] > 50_000
    assert [e["ph"] for e in events if e["name"] == "failure"] == ["i"]
    assert {e["pid"] for e in events} == {1}


def test_why_the_status_and_a_trace_show_a_message(daemon, folder):
    groups, data = join_here(), np.zeros(2, np.float32)
    with start_trace(folder / "trace", "--duration", "1h") as tracing:
        received = groups[1].recv(data, 0, tag=7)
        with pytest.raises(TimeoutError):
            received.wait(0.01)
        said = eventually(lambda: "has waited" in (text := run("gradbus", "why").stdout) and text)
        assert "for its receive from rank 0 with tag 7\n    rank 0 (pid " in said
        assert "0 messages, 0 B; 1 open" in run("gradbus", "status").stdout
        groups[0].send(np.ones(2, np.float32), 1, tag=7).wait()
        received.wait()
        assert "1 message, 8 B; 0 open" in run("gradbus", "status").stdout
        tracing.send_signal(signal.SIGINT)
    events = json.loads((folder / "trace").read_text())["traceEvents"]
    assert [(e["name"], e["args"]) for e in events if e["ph"] == "X"] == [
        ("send", {"sender": 0, "receiver": 1, "tag": 7, "bytes": 8})
    ]


def test_a_trace_ends_by_itself_and_is_whole_if_the_daemon_dies(daemon, folder):
    assert run("gradbus", "trace", "--duration=50ms", "-o", folder / "trace").returncode == 0
    assert "cannot write" in run("gradbus", "trace", "-o", folder / "no/trace").stderr
    with start_trace(folder / "trace") as tracing:
        daemon.process.kill()
        assert "gave no answer" in tracing.stderr.read()
    assert tracing.returncode == 1
    assert json.loads((folder / "trace").read_text())["traceEvents"] == []


def test_logs_are_json_lines_at_the_chosen_level(start_daemon):
    daemon = start_daemon("--log-format", "JSON")
    (group,) = join_here(1, name=NAME)
    run("gradbus", "config", "set", "log-level=warning")
    join_here(1, name="unlogged")
    group.abort("enough")
    with pytest.raises(gradbus.AbortedError):
        group.barrier().wait()
    lines = [json.loads(line) for line in (daemon.greeting + daemon.stop()).splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert [line["level"] for line in lines if "enough" in line["message"]] == ["warning"]
    assert "unlogged" not in str(lines)

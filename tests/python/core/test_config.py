"""The config file, its overrides and its reloads."""

import json
import re
import signal

import pytest

import gradbus
from harness import ROOT, join_here, run, sum_here

CLEAN = "chunk-size: 64MiB\ndrain-timeout: 90s\nsingle-node: true\nlog-format: json\n"
MEANING = {
    "chunk-size": "64MiB",
    "drain-timeout": "90s",
    "single-node": "true",
    "log-format": "json",
}


@pytest.fixture
def file(folder):
    return folder / "gradbusd.yaml"


def check(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return run("gradbus", "config", "check", file, "--json")


def values(outcome, part="settings"):
    assert outcome.returncode == 0, outcome.stderr
    return {each["key"]: each["value"] for each in json.loads(outcome.stdout)[part]}


def config(*words):
    return run("gradbus", "config", *words, "--json")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("\n", "  # a remark\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.rstrip(),
        CLEAN.upper(),
        CLEAN.replace("-", "_"),
        f"---\n{CLEAN}...\n",
        CLEAN + CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        json.dumps(MEANING),
        "chunk-size: 64 mib\ndrain-timeout: 1m 30s\nsingle-node: Yes\nlog-format: 'JSON'",
        "chunk-size: 67108864\ndrain-timeout: 1.5 min\nsingle-node: on\nlog-format: ' json '",
        "chunk-size: 64Mi\ndrain-timeout: 90\nsingle-node: 1\nlog-format: json",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(file, content):
    assert values(check(file, content)) == MEANING


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("chunksize: 1MiB", 'no key is called "chunksize"; did you mean chunk-size?'),
        ("chunk-size: 1M", "write 1MiB or 1MB"),
        ("chunk-size: 1MbI", '"MbI" is not a unit here; did you mean 1M'),
        ("chunk-size: 1,5MiB", "is not a size"),
        ("chunk-size: 1GiB", "the nearest is 64MiB"),
        ("chunk-size: 5000", "the nearest is 4KiB"),
        ("max-clients: 1.024", "is not a whole number"),
        ("max-clients: -1", "the nearest is 1"),
        ("peer-timeout: 5 secnds", "did you mean 5seconds?"),
        ("single-node: ture", "did you mean true?"),
        ("log-level: warnign", "did you mean warning?"),
        ("metrics-address: 9464", "is not HOST:PORT"),
        ("admin-group: nobody-has-this", "no group is called"),
        ("threads: 3", "threads has another value at"),
        ("interface: [eth0, eth1]", "holds a list"),
        ("control-address: :1", "control-address requires control-tls-cert"),
        ('node-name: "\\e[2J"', r'"\x1b[2J" is not one line of UTF-8 text'),
    ],
)
def test_a_fault_is_named_with_its_line(file, line, text):
    for outcome in (
        check(file, f"# Hello\nthreads: 2\n{line}\n"),
        run("gradbusd", "--config", file),
    ):
        assert outcome.returncode == 2
        assert f"{file}:3: " in outcome.stderr
        assert text in outcome.stderr


@pytest.mark.parametrize(
    "content", ["threads=2", "[daemon]\nthreads = 2", "a: 'b", b"\xff\x00\x1b"]
)
def test_what_is_no_yaml_is_told_the_shape(file, content):
    outcome = check(file, content)
    assert outcome.returncode == 2
    assert 'write each setting as "key: value"' in outcome.stderr


def test_a_named_file_must_exist(file):
    outcome = run("gradbusd", "--config", file)
    assert outcome.returncode == 2
    assert "cannot read the config file" in outcome.stderr


def test_flags_override_variables_which_override_the_file(file, start_daemon, monkeypatch):
    file.write_text("max-clients: 11\nmax-groups: 11\nmax-buffers: 11\n")
    monkeypatch.setenv("GRADBUS_MAX_GROUPS", "22")
    monkeypatch.setenv("GRADBUS_MAX_BUFFERS", "22")
    start_daemon("--config", file, "--max-buffers", "33")
    found = {
        s["key"]: (s["value"], s["source"]) for s in json.loads(config("get").stdout)["settings"]
    }
    assert [found[f"max-{key}"] for key in ("gpu-bytes", "clients", "groups", "buffers")] == [
        ("8TiB", "DEFAULT"),
        ("11", "FILE"),
        ("22", "VARIABLE"),
        ("33", "FLAG"),
    ]
    assert run("gradbus", "config", "get", "Max_Clients").stdout == "11\n"


def test_what_get_prints_is_a_file_that_says_the_same(file, start_daemon):
    start_daemon("--node-name", "a: #b", "--metrics-address", "127.0.0.1:0")
    assert values(check(file, run("gradbus", "config", "get").stdout)) == values(config("get"))


def test_a_reload_is_all_or_nothing_and_disturbs_no_job(file, start_daemon):
    file.write_text("threads: 1\n")
    daemon = start_daemon("--config", file)
    groups = join_here()
    file.write_text("threads: 2\nmax-groups: 1\nlog-level: loud\n")
    assert f"{file}:3: log-level" in config("reload").stderr
    daemon.wait_for_log("changed nothing")
    assert values(config("get"))["max-groups"] == "4096"
    assert "the last reload was refused" in run("gradbus", "doctor").stdout

    file.write_text("threads: 2\nmax-groups: 1\n")
    daemon.process.send_signal(signal.SIGHUP)
    said = daemon.wait_for_log("config: applied")
    assert 'applied max-groups "1"; a restart would apply threads "2"' in said
    assert values(config("reload"), "needs_restart") == {"threads": "2"}
    assert values(config("get"))["threads"] == "1"
    with pytest.raises(gradbus.ResourceExhaustedError, match="max-groups"):
        join_here(1)
    assert sum_here(groups) == 3


def test_set_is_all_or_nothing_and_outlasts_a_reload(file, start_daemon):
    file.write_text("max-groups: 7\n")
    start_daemon("--config", file)
    for bad, text in (("max-clients=lots", "whole number"), ("threads=1", "needs a restart")):
        outcome = config("set", "max-groups=9", bad)
        assert (outcome.returncode, text in outcome.stderr) == (2, True)
        assert values(config("get"))["max-groups"] == "7"
    assert values(config("set", "max-groups", "9"), "applied") == {"max-groups": "9"}
    assert values(config("reload"), "applied") == {}
    assert values(config("unset", "max-groups"), "applied") == {"max-groups": "7"}


@pytest.mark.parametrize("path", ["gradbusd.yaml", "kubernetes/daemonset/gradbusd.yaml"])
def test_the_files_that_ship_are_valid(path):
    assert values(config("check", ROOT / "deploy" / path))


def test_the_reference_has_every_key_with_its_default(start_daemon, monkeypatch):
    monkeypatch.delenv("GRADBUS_INTERFACE")
    start_daemon()
    rows = re.findall(
        r"^\| `([a-z-]+)` \| `?(.*?)`? ?\| (yes)? ?\| (.+) \|$",
        (ROOT / "docs/reference.md").read_text(),
        re.MULTILINE,
    )
    actual = json.loads(config("get").stdout)["settings"]
    actual[0]["value"] = "/run/gradbus/gradbusd.sock"
    assert [(key, default, bool(live)) for key, default, live, _ in rows] == [
        (each["key"], each["value"], each["live"]) for each in actual
    ]
    explained = "".join(run("gradbusd", "--help").stdout.split())
    for key, _, _, meaning in rows:
        assert "".join(meaning.replace("`", "").split()) in explained, key

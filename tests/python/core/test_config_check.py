"""`gradbus config check` beside the daemon, and the spellings of paths, tags and switches."""

import json
import os
import socket

import pytest

import gradbus
from harness import run


@pytest.fixture
def file(folder, monkeypatch):
    monkeypatch.delenv("GRADBUS_INTERFACE")
    monkeypatch.setenv("HOME", str(folder))
    return folder / "c.yaml"


def assert_both_refuse(file, text):
    check = run("gradbus", "config", "check", file)
    assert (check.returncode, text in check.stderr) == (2, True), check.stderr
    assert "valid" not in check.stdout
    daemon = run("gradbusd", "--config", file, timeout=60, cwd=file.parent)
    assert daemon.returncode in (1, 2)
    assert text in daemon.stderr


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("socket: " + "x" * 110, "Linux allows 1 to 107"),
        ("socket: a/b/s", "No such file or directory"),
        ("socket: c.yaml", "exists and is not a socket"),
        ("socket: c.yaml/s", "Not a directory"),
        ("socket: $HOME/s", "has a variable"),
        ("socket: ${HOME}/s", "has a variable"),
        ("socket: ~nobody-has-this/s", "is no user's home folder"),
        ("socket: s\ninterface: 127.0.0.2", "not an address of this node"),
        ("socket: s\ntls-cert: a\ntls-key: b\ntls-ca: c", "cannot read"),
        ("socket: s\ntls-cert: c.yaml\ntls-key: c.yaml\ntls-ca: c.yaml", "are PEM files"),
        (
            (
                "socket: s\ncontrol-address: 127.0.0.1:0\ncontrol-tls-cert: c.yaml\n"
                "control-tls-key: c.yaml\ncontrol-tls-ca: c.yaml"
            ),
            "are PEM files",
        ),
        ("socket: s\nsingle-node: !true", 'c.yaml:2: "!true" is a YAML tag'),
        ("socket: s\nthreads: !!int 2", "is a YAML tag"),
        ("socket: s\nnode-name: !env NAME", "is a YAML tag"),
        ("socket: s\n!key threads: 2", "is a YAML tag"),
        ("--- !settings\nsocket: s", "is a YAML tag"),
    ],
)
def test_the_check_refuses_what_the_daemon_does(file, content, text):
    file.write_text(content + "\n")
    assert_both_refuse(file, text)


def test_the_check_refuses_a_missing_gpu(file, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    file.write_text("socket: s\nrequire-gpu: true")
    assert_both_refuse(file, "require-gpu is set")


def test_the_check_refuses_a_key_of_another_certificate(file, tls):
    own, other = tls("one"), tls("two")
    file.write_text(f"socket: s\ntls-cert: {own[1]}\ntls-key: {other[3]}\ntls-ca: {own[5]}")
    assert_both_refuse(file, "the key is the certificate's")
    file.write_text(f"socket: s\ntls-cert: {own[1]}\ntls-key: {own[3]}\ntls-ca: {own[5]}")
    assert run("gradbus", "config", "check", file).returncode == 0


@pytest.mark.parametrize("key", ["metrics-address: 127.0.0.1:", "interface: lo\npeer-port: "])
def test_a_port_may_be_taken_only_by_the_files_own_daemon(file, start_daemon, key):
    del os.environ["GRADBUS_SOCKET"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        file.write_text(f"socket: s\n{key}{port}")
        assert_both_refuse(file, f"127.0.0.1:{port}")
    start_daemon("--config", file)
    assert run("gradbus", "config", "check", file).returncode == 0


def test_the_check_creates_nothing_and_reads_a_pipe(file, folder):
    content = f"socket: {folder}/run/s"
    assert run("gradbus", "config", "check", "/dev/stdin", input=content).returncode == 0
    assert list(file.parent.iterdir()) == []


def test_a_variable_hides_no_fault_of_the_file(file, monkeypatch):
    file.write_text("socket: a/b/s")
    monkeypatch.setenv("GRADBUS_SOCKET", str(file.with_name("s")))
    assert run("gradbus", "config", "check", file).returncode == 2


@pytest.mark.parametrize("source", ["file", "variable", "flag"])
def test_a_tilde_means_home(file, start_daemon, folder, source):
    os.environ["GRADBUS_SOCKET"] = "~/s" if source == "variable" else ""
    file.write_text("socket: ~/s" if source == "file" else "")
    start_daemon("--config=~/c.yaml", *(["--socket=~/s"] if source == "flag" else []))
    assert (folder / "s").is_socket()
    assert run("gradbus", "--socket=~/s", "status").returncode == 0
    assert run("gradbus", "config", "check", "~/c.yaml").returncode == 0
    assert gradbus.Client("~/s").connected


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        (["--single-node"], "true"),
        (["--single-node", "true"], "true"),
        (["--single-node=true"], "true"),
        (["--single-node", "false"], "false"),
        (["--single-node=false"], "false"),
        (["--single-node", "Off"], "false"),
        (["--single-node", "0"], "false"),
    ],
)
def test_a_switch_takes_a_value_as_a_flag(file, start_daemon, flags, value):
    file.write_text(f"single-node: {value == 'false'}")
    start_daemon(*flags, "--config", file)
    found = json.loads(run("gradbus", "config", "get", "single-node", "--json").stdout)
    assert (found["value"], found["source"]) == (value, "FLAG")


def test_a_switch_refuses_another_word(file):
    done = run("gradbusd", "--socket", file.with_name("s"), "--single-node", "flase")
    assert (done.returncode, "did you mean false?" in done.stderr) == (2, True)

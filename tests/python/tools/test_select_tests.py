"""How `./dev test` chooses tests, in a small repository whose Bazel gives fixed answers."""

import re
import shlex

import pytest

from select_tests import BazelRun, PytestRun, SelectionError, select

FILES = {
    "BUILD": "",
    "build/bazel-bin/tests/python/core/test_copy.py": "",
    "cli/BUILD": "",
    "cli/main.cc": "",
    "docs/index.md": "",
    "queue/BUILD": "",
    "queue/group.cc": "",
    "queue/ring.h": "",
    "queue/ring_test.cc": "TEST(RingTest, Wraps) {}\nTEST_P(RingTest,\n       TimesOut) {}",
    "queue/order_test.cc": "TEST_F(OrderTest, Holds) {}",
    "queue/forgotten_test.cc": "TEST(ForgottenTest, Exists) {}",
    "tests/gpu/BUILD": "",
    "tests/gpu/stream_test.cc": "TEST(StreamTest, TimesOut) {}",
    "tests/python/core/test_client.py": "def test_wraps(): ...",
    "tests/python/new/test_new.py": "def test_new(): ...",
    "tests/python/tools/test_tool.py": "def test_tool(): ...",
    # In one piece, the mark would select this very file.
    "tests/python/torch/test_ddp.py": "@pytest.mark." + "every_torch\ndef test_buckets(): ...",
}
QUEUE, GPU = "//queue:queue_test", "//tests/gpu:gpu_test"
CLIENT, NEW, TOOL, DDP = (name for name in FILES if name.startswith("tests/python"))
ANSWERS = {
    r"except .*//tests/gpu/": [QUEUE],
    r"^tests\(//\.\.\.\)$": [QUEUE, GPU],
    r"^tests\(//queue(/\.\.\.|:all|:queue_test)\)$": [QUEUE],
    r"^tests\(//tests/(\.\.\.|gpu:all)\)$": [GPU],
    r"^filter.*//queue:group\.cc": ["//queue:group.cc"],
    r"^filter.*//queue:(ring|order)_test\.cc": ["//queue:a_test.cc"],
    r"^filter.*//tests/gpu:stream_test\.cc": ["//tests/gpu:stream_test.cc"],
    r"rdeps\(set\(//queue:group\.cc\)": ["//queue:library"],
    r"rdeps\(set\(//queue:(library|a_test\.cc)\)": [QUEUE],
    r"rdeps\(set\(//tests/gpu:stream_test\.cc\)": [GPU],
}


@pytest.fixture
def choose(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def query(expression):
        return next((found for key, found in ANSWERS.items() if re.search(key, expression)), [])

    return lambda line, cwd=".": select(shlex.split(line), tmp_path, tmp_path / cwd, query)


def cases_of(run):
    patterns = run.options[0].removeprefix("--test_filter=").split(":")
    return [pattern for pattern in patterns if "*" not in pattern]


def test_no_argument_is_every_suite(choose):
    selection = choose("")
    assert selection.bazel == [BazelRun(c, ["//..."], []) for c in ("cpp", "asan", "tsan")]
    needs = ["driver", "gpu-programs", "mpi", "operations", "simulation", "trainers"]
    assert selection.pytest == PytestRun([CLIENT, NEW, TOOL, DDP], needs, [])
    assert selection.torch_versions == {
        suite: PytestRun([DDP], [suite], ["-m", "every_torch"])
        for suite in ("torch-oldest", "torch-newest")
    }


def test_any_test_runs_on_another_pytorch_only_when_asked(choose):
    selection = choose(f"torch-newest {TOOL}")
    assert (selection.bazel, selection.pytest) == ([], None)
    assert selection.torch_versions == {"torch-newest": PytestRun([TOOL], ["torch-newest"], [])}
    assert choose("python").torch_versions == choose(DDP).torch_versions == {}


def test_a_suite_runs_alone(choose):
    assert choose("asan").bazel == [BazelRun("asan", ["//..."], [])]
    assert choose("asan").pytest is None
    assert choose("python").bazel == []


def test_the_quick_tier_has_one_configuration_and_no_packages(choose):
    selection = choose("quick")
    assert selection.bazel == [BazelRun("cpp", [QUEUE], [])]
    assert selection.pytest.paths == [CLIENT, TOOL]
    assert selection.pytest.options == ["-m", "not packaged"]


@pytest.mark.parametrize("path", ["queue", "queue/", "queue/group.cc", QUEUE])
def test_a_folder_a_source_or_a_label_runs_whole_targets_and_no_python(choose, path):
    assert choose(path).bazel == [BazelRun("cpp", [QUEUE], [])]
    assert choose(path).pytest is None


@pytest.mark.parametrize("path", ["queue/ring_test.cc", "queue/ring.h"])
def test_a_test_file_runs_only_its_own_cases(choose, path):
    (run,) = choose(f"tsan {path}").bazel
    assert (run.config, run.targets) == ("tsan", [QUEUE])
    assert cases_of(run) == ["RingTest.Wraps", "RingTest.TimesOut"]
    assert ":*/RingTest.TimesOut/*:" in run.options[0]


def test_a_files_filter_does_not_narrow_another_target(choose):
    whole, filtered = choose("queue tests/gpu/stream_test.cc").bazel
    assert whole == BazelRun("cpp", [QUEUE], [])
    assert (filtered.targets, cases_of(filtered)) == ([GPU], ["StreamTest.TimesOut"])


def test_a_folder_may_hold_both_kinds(choose):
    assert choose("tests").bazel == [BazelRun("cpp", [GPU], [])]
    assert choose(".").pytest.paths == choose("tests").pytest.paths == [CLIENT, NEW, TOOL, DDP]


def test_a_node_id_is_relative_to_the_working_folder(choose):
    selection = choose("test_ddp.py::test_buckets[a/b]", cwd="tests/python/torch")
    assert selection.bazel == []
    assert selection.pytest == PytestRun([f"{DDP}::test_buckets[a/b]"], [], [])


def test_a_folder_with_no_listed_needs_gets_them_all(choose):
    assert choose(NEW).pytest.needs == choose("python").pytest.needs


def test_a_name_chooses_from_both_kinds_in_either_case(choose):
    selection = choose("-k WRAPS")
    (run,) = selection.bazel
    assert (run.config, run.targets, cases_of(run)) == ("cpp", [QUEUE], ["RingTest.Wraps"])
    assert (selection.pytest.paths, selection.pytest.options) == ([CLIENT], ["-k", "WRAPS"])


def test_a_name_builds_only_what_has_it(choose):
    assert choose("-k TimesOut").pytest is None
    assert choose("-k TimesOut").bazel[0].targets == [QUEUE, GPU]
    assert choose("quick -k TimesOut").bazel[0].targets == [QUEUE]
    assert choose("-k buckets").bazel == []


def test_python_tests_take_an_expression(choose):
    assert choose("python -k 'not a'").pytest.options == ["-k", "not a"]


def test_options_reach_the_runner_that_knows_them(choose):
    options = choose("queue --jobs 1 --gtest_repeat=2").bazel[0].options
    assert options == ["--jobs", "1", "--test_arg=--gtest_repeat=2"]
    assert choose(f"{DDP} --timeout 5 -- -x").pytest.options == ["--timeout", "5", "-x"]
    both = choose("tests -x --nocache_test_results")
    assert (both.bazel[0].options, both.pytest.options) == (["--nocache_test_results"], ["-x"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quikc", "neither a path nor a suite"),
        ("..", "outside this checkout"),
        ("docs", "'docs' has no test"),
        ("queue cli/main.cc", "'cli/main.cc' has no test"),
        ("//cli:main", "'//cli:main' has no test"),
        ("python queue", "no test of the suite python"),
        (f"asan {DDP}", "no test of the suite asan"),
        ("queue/forgotten_test.cc", "add it to its BUILD file"),
        ("queue/ring_test.cc::Wraps", "queue/ring_test.cc -k Wraps"),
        ("-k nothing", "none of these tests has 'nothing'"),
        ("queue/order_test.cc -k Wraps", "none of these tests has 'Wraps'"),
        ("-k 'a or b'", "one plain name"),
        ("-k", "needs a name"),
        ("-k a -k b", "given twice"),
        ("-x queue", "put a suite or a path before -x"),
        (f"{DDP} --gtest_repeat=2", "are for C\\+\\+ tests"),
    ],
)
def test_what_chooses_nothing_is_an_error(choose, line, message):
    with pytest.raises(SelectionError, match=message):
        choose(line)

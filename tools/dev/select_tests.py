"""Turns the arguments of `./dev test` into runs of Bazel and pytest.

This runs on the machine's own Python, so that a C++ test never waits for a Python environment.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

USAGE = """\
usage: ./dev test [SUITE...] [PATH...] [-k NAME] [OPTION...]

With no arguments, every test runs: all the suites but quick.

SUITE    quick    the C++ unit tests, the short end-to-end tests, and the core Python tests
         cpp      the C++ tests
         asan     the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
         tsan     the C++ tests under ThreadSanitizer
         python   the Python tests
         torch-oldest, torch-newest
                  the Python tests that are marked every_torch, on the oldest supported PyTorch or
                  the newest. With a path or -k, any Python tests.
PATH     a test file, a folder, a C++ source or header whose unit test is in its folder,
         a pytest node id, or a Bazel label. With a suite, its tests run in that suite.
-k NAME  only the tests whose names contain NAME, in upper or lower case. Only the files that
         spell NAME are built and run. Python tests also take pytest's expressions.
OPTION   goes to pytest or Bazel, whichever runs. If both do, Bazel gets --test_*,
         --runs_per_test and --nocache_test_results. GoogleTest always gets --gtest_*.

  ./dev test daemon/queue/group.cc
  ./dev test tsan tests/e2e/fence_test.cc --runs_per_test=10
  ./dev test tests/python/torch -k all_reduce -x
"""

_CONFIGS = ("cpp", "asan", "tsan")
# Each of these suites runs on the layer of its name.
_TORCH_VERSIONS = ("torch-oldest", "torch-newest")
_TORCH_MARKER = "every_torch"
_SUITES = (*_CONFIGS, "python", *_TORCH_VERSIONS)
_PYTHON_TESTS = Path("tests/python")
_QUICK_TARGETS = (
    "tests(//...) except (//tests/fuzz/... + //tests/gpu/... + //tests/scale/..."
    " + //tests/e2e:long_test)"
)
_QUICK_FOLDERS = ("core", "tools")
_BAZEL_OPTIONS = ("--test_", "--runs_per_test", "--nocache_test_results")

# What the Python tests of a folder need besides the product; pytest.sh provides it. "driver" is the
# simulated CUDA driver, "operations" is environment-operations.yml, "simulation" is the program of
# tests/scale, and "trainers" is the layer with DeepSpeed and Ray. Other folders get it all.
_EVERY_NEED = ("driver", "gpu-programs", "mpi", "operations", "simulation", "trainers")
_NEEDS = {
    "core": ("driver", "operations"),
    "deploy": ("operations",),
    "frameworks": ("driver", "mpi"),
    "gpu": ("driver", "gpu-programs", "operations"),
    "nodes": ("driver", "simulation"),
    "packaging": ("driver", "gpu-programs", "operations"),
    "recipes": ("operations", "trainers"),
    "recovery": ("driver",),
    "tools": (),
    "torch": (),
}

_TEST_MACRO = re.compile(r"^(?:TYPED_)?TEST(?:_F|_P)?\(\s*(\w+),\s*(\w+)\s*\)", re.MULTILINE)

# Returns the labels that a Bazel query finds.
Query = Callable[[str], list[str]]


class SelectionError(Exception):
    """The arguments are malformed, or choose no test."""


@dataclass
class BazelRun:
    config: str
    targets: list[str]
    options: list[str]


@dataclass
class PytestRun:
    paths: list[str]
    needs: list[str]
    options: list[str]


@dataclass
class Selection:
    bazel: list[BazelRun]
    pytest: PytestRun | None
    torch_versions: dict[str, PytestRun]  # By suite.


@dataclass
class _Request:
    suites: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    name: str | None = None
    options: list[str] = field(default_factory=list)


@dataclass
class _Tests:
    targets: list[str] = field(default_factory=list)  # These run whole.
    sources: list[Path] = field(default_factory=list)  # Only the cases in these files run.
    python: list[str] = field(default_factory=list)  # Files and node ids.

    def extend(self, more: _Tests) -> None:
        self.targets += more.targets
        self.sources += more.sources
        self.python += more.python


def _parse(arguments: Sequence[str]) -> _Request:
    request, words = _Request(), iter(arguments)
    for word in words:
        if word == "--":
            request.options += words
        elif word.startswith("-k"):
            if request.name is not None:
                raise SelectionError("-k is given twice; give one name")
            request.name = word[2:] or next(words, "")
            if not request.name.strip():
                raise SelectionError("-k needs a name, as in: ./dev test -k timeout")
        elif word.startswith("-") or request.options:
            request.options.append(word)
        elif word in (*_SUITES, "quick"):
            request.suites.append(word)
        else:
            request.paths.append(word)
    if request.options and not (request.suites or request.paths or request.name):
        raise SelectionError(
            f"put a suite or a path before {request.options[0]}, as in: ./dev test quick -x"
        )
    return request


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _file_of(node_id: str) -> Path:
    return Path(node_id.partition("::")[0])


def _gtest_filter(cases: Iterable[str]) -> str:
    """Matches each `Suite.Name`, also with the additions of parameterized and typed tests."""
    patterns = (f"{c}:{c}/*:*/{c}/*:{c.replace('.', '/*.')}" for c in cases)
    return "--test_filter=" + ":".join(patterns)


class _Repository:
    """Finds tests. Every path that it takes or returns is relative to the root."""

    def __init__(self, root: Path, query: Query) -> None:
        self._root, self._query = root, query

    def _files(self, folder: Path, pattern: str) -> list[Path]:
        top = self._root / folder
        found = list(top.glob(pattern))
        for child in top.iterdir():
            if child.is_dir() and child != self._root / "build" and not child.name.startswith("."):
                found += child.rglob(pattern)
        return sorted(path.relative_to(self._root) for path in found)

    def python_tests(self, folder: Path) -> list[str]:
        files = self._files(folder, "test_*.py")
        return [str(file) for file in files if _PYTHON_TESTS in file.parents]

    def mentions(self, file: Path, name: str) -> bool:
        return name.lower() in f"{file}\n{(self._root / file).read_text()}".lower()

    def cases(self, source: Path, name: str | None) -> list[str]:
        """Returns each `Suite.Name` of a GoogleTest file that contains `name`."""
        found = map(".".join, _TEST_MACRO.findall((self._root / source).read_text()))
        return [case for case in found if (name or "").lower() in case.lower()]

    def sources_of(self, targets: Iterable[str]) -> list[Path]:
        """Returns the GoogleTest files in the packages of `targets`."""
        folders = _unique(target[2:].partition(":")[0] for target in targets)
        found = (file for folder in folders for file in (self._root / folder).glob("*_test.cc"))
        return sorted(file.relative_to(self._root) for file in found)

    def targets_using(self, file: Path) -> list[str]:
        """Returns the tests of the file's own package that are built from it."""
        package = next((p for p in file.parents if (self._root / p / "BUILD").exists()), Path())
        if package == Path():
            return []
        # rdeps() would load Bazel's own tools, which need the network, so this goes by levels.
        users: list[str] = []
        level = self._query(f"filter('^//{package}:{file.relative_to(package)}$', //{package}:*)")
        while level:
            users += level
            found = self._query(f"same_pkg_direct_rdeps(set({' '.join(level)}))")
            level = [label for label in found if label not in users]
        return [test for test in self._query(f"tests(//{package}:all)") if test in users]

    def tests_at(self, word: str, cwd: Path) -> _Tests:
        if word.startswith("//"):
            return _Tests(targets=self._query(f"tests({word})"))
        full = (cwd / _file_of(word)).resolve()
        if not full.exists():
            raise SelectionError(
                f"'{word}' is neither a path nor a suite (quick, {', '.join(_SUITES)}); "
                "to choose tests by name, use -k NAME"
            )
        if not full.is_relative_to(self._root):
            raise SelectionError(f"'{word}' is outside this checkout, {self._root}")
        path, (_, colons, test) = full.relative_to(self._root), word.partition("::")
        if path.match("test_*.py"):
            return _Tests(python=[f"{path}{colons}{test}"])
        if colons:
            raise SelectionError(f"'{path}' is no Python test file; write: {path} -k {test}")
        if full.is_dir():
            pattern = "//" + "/".join([*path.parts, "..."])
            targets = self._query(f"tests({pattern})") if self._files(path, "BUILD") else []
            return _Tests(targets=targets, python=self.python_tests(path))
        unit_test = path if path.match("*_test.cc") else path.with_name(f"{path.stem}_test.cc")
        if (self._root / unit_test).exists():
            return _Tests(sources=[unit_test])
        return _Tests(targets=self.targets_using(path))

    def quick_tests(self) -> _Tests:
        files = [file for f in _QUICK_FOLDERS for file in self.python_tests(_PYTHON_TESTS / f)]
        return _Tests(targets=self._query(_QUICK_TARGETS), python=files)


def _find(request: _Request, suites: list[str], repository: _Repository, cwd: Path) -> _Tests:
    """Returns the tests of `suites` that the request's paths choose."""
    has_cpp, has_python = bool(set(suites) & set(_CONFIGS)), bool(set(suites) - set(_CONFIGS))
    tests = repository.quick_tests() if "quick" in request.suites else _Tests()
    if not request.paths and "quick" not in request.suites:
        tests = _Tests(targets=["//..."], python=repository.python_tests(_PYTHON_TESTS))
        if has_cpp and request.name:
            tests.targets = repository.tests_at("//...", cwd).targets
    for word in request.paths:
        found = repository.tests_at(word, cwd)
        if not ((has_cpp and (found.targets or found.sources)) or (has_python and found.python)):
            where = f" of the suite {' or '.join(request.suites)}" if request.suites else ""
            raise SelectionError(
                f"'{word}' has no test{where}; name a test file, or run: ./dev test quick"
            )
        tests.extend(found)
    return _Tests(
        targets=_unique(tests.targets) if has_cpp else [],
        sources=tests.sources if has_cpp else [],
        python=_unique(tests.python) if has_python else [],
    )


def _bazel_groups(
    tests: _Tests, name: str | None, repository: _Repository
) -> list[tuple[list[str], list[str]]]:
    """Returns the targets and options of each run. Bazel applies a filter to a whole run."""
    whole = [] if name else tests.targets
    targets: list[str] = []
    cases: list[str] = []
    for source in [*tests.sources, *(repository.sources_of(tests.targets) if name else [])]:
        if not (matching := repository.cases(source, name)):
            if not name:
                raise SelectionError(f"'{source}' defines no test")
            continue
        owners = repository.targets_using(source)
        if not owners:
            raise SelectionError(f"no test is built from '{source}'; add it to its BUILD file")
        if source not in tests.sources:
            owners = [owner for owner in owners if owner in tests.targets]
        if owners := [owner for owner in owners if owner not in whole]:
            targets += owners
            cases += matching
    groups = [(whole, []), (_unique(targets), [_gtest_filter(_unique(cases))])]
    return [group for group in groups if group[0]]


def _needs(paths: Iterable[str]) -> list[str]:
    folders = (_file_of(path).parts[len(_PYTHON_TESTS.parts)] for path in paths)
    return sorted({need for folder in folders for need in _NEEDS.get(folder, _EVERY_NEED)})


def _on_torch_versions(
    suites: list[str], paths: list[str], options: list[str]
) -> dict[str, PytestRun]:
    versions = [suite for suite in suites if suite in _TORCH_VERSIONS]
    return {suite: PytestRun(paths, [*_needs(paths), suite], options) for suite in versions}


def select(arguments: Sequence[str], root: Path, cwd: Path, query: Query) -> Selection:
    """Returns at least one run, or raises SelectionError."""
    request, repository = _parse(arguments), _Repository(root, query)
    name = request.name
    # A sanitizer runs only in the full run, or when it is asked for.
    default = ["cpp", "python"] if arguments and arguments != ["--"] else list(_SUITES)
    suites = _unique(suite for suite in request.suites if suite != "quick") or default
    tests = _find(request, suites, repository, cwd)

    if name and re.fullmatch(r"[\w.]+", name):
        if len(tests.python) > 1:
            tests.python = [p for p in tests.python if repository.mentions(_file_of(p), name)]
    elif name and (tests.targets or tests.sources):
        raise SelectionError(
            f"C++ tests take one plain name after -k, not '{name}'; "
            f"for an expression of pytest's, write: ./dev test python -k '{name}'"
        )
    groups = _bazel_groups(tests, name, repository)
    if not groups and not tests.python:
        raise SelectionError(f"none of these tests has '{name}' in its name")

    for_bazel, for_pytest = [], ["-k", name] if name else []
    if "quick" in request.suites:
        for_pytest += ["-m", "not packaged"]
    for option in request.options:
        if option.startswith("--gtest_"):
            for_bazel.append(f"--test_arg={option}")
        elif not tests.python or (groups and option.startswith(_BAZEL_OPTIONS)):
            for_bazel.append(option)
        else:
            for_pytest.append(option)
    if for_bazel and not groups:
        raise SelectionError("--gtest_* options are for C++ tests, and none is chosen")
    on_versions, marker = tests.python, []
    if not request.paths and not name:
        on_versions = [
            p for p in tests.python if repository.mentions(Path(p), f"mark.{_TORCH_MARKER}")
        ]
        marker = ["-m", _TORCH_MARKER]
    has_python = tests.python and "python" in suites
    return Selection(
        bazel=[
            BazelRun(config, targets, options + for_bazel)
            for config in suites
            if config in _CONFIGS
            for targets, options in groups
        ],
        pytest=PytestRun(tests.python, _needs(tests.python), for_pytest) if has_python else None,
        torch_versions=_on_torch_versions(
            suites if on_versions else [], on_versions, marker + for_pytest
        ),
    )

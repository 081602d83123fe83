"""Reads the outcomes of test cases from pytest's JUnit reports and Bazel's event logs."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


@dataclass
class Outcomes:
    """How many tests passed, and which did not."""

    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def add(self, suite: str, more: Outcomes) -> None:
        self.passed += more.passed
        self.failed += [f"{suite} {name}" for name in more.failed]
        self.skipped += [f"{suite} {name}" for name in more.skipped]

    def summary(self) -> str:
        """Names each test that did not pass, so that the end of a long log is enough to find it."""
        lines = [f"SKIPPED {name}" for name in self.skipped]
        lines += [f"FAILED {name}" for name in self.failed]
        counts = f"{self.passed} passed, {len(self.failed)} failed, {len(self.skipped)} skipped"
        return "\n".join([*lines, counts])


def read_junit(*reports: Path) -> Outcomes:
    outcomes = Outcomes()
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            name = ".".join(filter(None, (case.get("classname"), case.get("name"))))
            tags = {child.tag for child in case}
            if tags & {"failure", "error"}:
                outcomes.failed.append(name)
            elif "skipped" in tags:
                outcomes.skipped.append(name)
            else:
                outcomes.passed += 1
    return outcomes


def read_bazel(events: Path) -> Outcomes:
    reports = [
        Path(unquote(urlparse(output["uri"]).path))
        for line in events.read_text().splitlines()
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", [])
        if output["name"] == "test.xml"
    ]
    return read_junit(*reports)

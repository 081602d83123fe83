"""Counts the test cases in pytest's JUnit reports and Bazel's event logs."""

import json
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_junit(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["failed"] += 1
        elif "skipped" in tags:
            counts["skipped"] += 1
            print(f"SKIPPED {case.get('classname')}.{case.get('name')}")
        else:
            counts["passed"] += 1
    return counts


def count_bazel(events: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in events.read_text().splitlines():
        event = json.loads(line)
        for output in event.get("testResult", {}).get("testActionOutput", []):
            if output["name"] == "test.xml":
                counts += count_junit(Path(unquote(urlparse(output["uri"]).path)))
    return counts

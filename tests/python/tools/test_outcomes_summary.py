"""The last lines of `./dev test`."""

import json

from outcomes import Outcomes, read_bazel, read_junit

REPORT = """<testsuites><testsuite>
<testcase classname="Ring" name="Wraps"/>
<testcase classname="Ring" name="Holds"><failure message="1 != 2"/></testcase>
<testcase classname="Gpu" name="Sums"><skipped/></testcase>
<testcase name="queue/queue_test"><error message="exited with 139"/></testcase>
</testsuite></testsuites>"""


def test_names_what_did_not_pass_and_ends_with_the_counts(tmp_path):
    report, events = tmp_path / "a report.xml", tmp_path / "events.json"
    report.write_text(REPORT)
    outputs = [{"name": "test.log", "uri": ""}, {"name": "test.xml", "uri": report.as_uri()}]
    events.write_text("{}\n" + json.dumps({"testResult": {"testActionOutput": outputs}}))
    assert read_bazel(events) == read_junit(report)

    total = Outcomes(passed=5)
    total.add("asan", read_bazel(events))
    assert total.summary().splitlines() == [
        "SKIPPED asan Gpu.Sums",
        "FAILED asan Ring.Holds",
        "FAILED asan queue/queue_test",
        "6 passed, 2 failed, 1 skipped",
    ]

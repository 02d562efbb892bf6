"""A night as JUnit XML: one test for each case."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from gradmark.model.alerts import Alert
from gradmark.model.records import Run
from gradmark.report.alerts import cause_of, commands_for, size_of

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(run: Run, alerts: Sequence[Alert]) -> str:
    alerted = {alert.case: alert for alert in alerts}
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="gradmark", tests=str(len(run.measurements)))
    for measurement in run.measurements:
        case = measurement.case
        test = SubElement(suite, "testcase", classname=case.op)
        test.set("name", f"{case.implementation} {case.setting}")
        test.set("time", f"{measurement.median_s('total') or 0:.9f}")
        if alert := alerted.get(case):
            tag = "error" if alert.status.is_failure else "failure"
            lines = [f"alert {alert.id}", cause_of(alert), *commands_for(alert).values()]
            SubElement(test, tag, message=size_of(alert)).text = "\n".join(lines)
        elif not measurement.status.is_correct:
            SubElement(test, "skipped", message=f"{measurement.status}: {measurement.reason}")
    for tag, total in (("failure", "failures"), ("error", "errors"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    return _NOT_IN_XML.sub("\ufffd", tostring(root, "unicode")) + "\n"

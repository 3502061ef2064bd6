import dataclasses
import json
from pathlib import Path

import pytest

from ssm_flops import Report
from ssm_flops.core.errors import InputError
from ssm_flops.report.counts import Row

NAME = "=1+[red]a_b|<i>\x1b[2J\\input{x}%"


@pytest.mark.parametrize(
    ("format", "written"),
    [
        ("text", r"=1+[red]a_b|<i>\x1b[2J\input{x}%"),
        ("csv", "\n'=1+[red]"),
        ("markdown", r"=1+\[red\]a_b\|\<i\>"),
        ("latex", r"\textbackslash{}input\{x\}\%"),
        ("html", "&lt;i&gt;"),
    ],
)
def test_names_stay_text(format, written):
    rows = (Row(NAME, "linear", "linear", 5, 0, 0, 0),)
    text = Report(NAME, "fvcore", "parallel", "dense", {}, rows, {}, {NAME: 1}, [NAME]).render(format)
    assert written in text and "\x1b" not in text


def test_a_stored_report_of_schema_1_opens_whole():
    stored = json.loads(Path(__file__).with_name("schema_1.json").read_text())
    reopened = Report.from_dict(stored).to_dict()
    assert {key: reopened[key] for key in stored} == stored


def test_a_stored_report_opens_after_a_field_is_added():
    stored = json.loads(Path(__file__).with_name("schema_1.json").read_text())
    later = dataclasses.make_dataclass("Later", [("joules", int, None)], bases=(Report,), frozen=True)
    assert (later.from_dict(stored).total, later.from_dict(stored).joules) == (stored["total"], None)
    for key in ("name", "unsupported"):
        with pytest.raises(InputError, match=key):
            Report.from_dict({name: value for name, value in stored.items() if name != key})

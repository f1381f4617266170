"""Records have a fast encoding and a slower one for text that is not UTF-8. Either must give the record back."""

import json

import pytest

from gpuq.models.job import Job
from tests.scheduler.attempts import job


@pytest.mark.parametrize("text", ["plain", "café \U0001f600 \x1b\n", "not UTF-8: \udcff", "\ufffd"])
def test_any_text_comes_back_from_a_value_or_a_key(text):
    for variables in ({"NAME": text}, {text: "value"}):
        record = job().but(variables=variables)
        assert json.loads(record.encode().decode("ascii"))["variables"] == variables
        assert Job.decode(record.encode()) == record

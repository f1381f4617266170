import re

import pytest

from gpuq.admin.default_config import default_config
from gpuq.config import read_settings
from gpuq.errors import Refused
from gpuq.models.settings import Settings
from tests.box import ROOT


def read(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    return read_settings(tmp_path / "config.toml")


def test_as_written_it_sets_nothing(tmp_path):
    assert not any(section.model_fields_set for _, section in read(default_config(), tmp_path))


def test_every_key_can_be_uncommented_and_then_holds_its_default_or_an_example(tmp_path):
    settings = read(re.sub(r"(?m)^# (\w+ = |\[)", r"\1", default_config()), tmp_path)
    assert not settings.hosts.model_fields_set
    for name, defaults in (pair for pair in Settings() if pair[0] != "hosts"):
        section = getattr(settings, name)
        assert section.model_fields_set == set(type(section).model_fields)
        for key, default in defaults:
            assert getattr(section, key) == default or default in (None, {}, ()), key


@pytest.mark.parametrize(
    ("text", "heading", "line"),
    [
        ("[scheduling.user_quotas]\nbob = 3", "[scheduling.user_quotas.bob]", "gpus = 3"),
        ('[scheduling.user_quotas]\n"*" = "2"', '[scheduling.user_quotas."*"]', "gpus = 2"),
        ('[scheduling.group_quotas]\nlongest = "2d"', "[scheduling.group_quotas.NAME]", 'longest = "2d"'),
        ("[scheduling]\nuser_quotas = 1", "[scheduling.user_quotas.NAME]", "gpus = 1"),
    ],
)
def test_a_quota_of_the_wrong_shape_is_answered_with_one_that_works(tmp_path, text, heading, line):
    with pytest.raises(Refused, match=re.escape(f"write `{heading}`, with `{line}`")):
        read(text, tmp_path)
    read(f"{heading}\n{line}", tmp_path)


def test_the_manuals_quotas_are_valid(tmp_path):
    (example,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/scheduling.md").read_text())
    rules = read(example, tmp_path).scheduling
    assert rules.user_quotas["*"].gpus and rules.group_quotas


def test_a_lab_daemon_started_by_hand_gets_the_file_and_keeps_an_edited_one(lab):
    edited = lab.home.config.read_text()
    assert edited != default_config()
    lab.gpuq("daemon", "stop")
    lab.home.config.unlink()
    assert lab.start().home.config.read_text() == default_config()
    assert "is valid" in lab.gpuq("doctor", user="nobody", code=None).stdout

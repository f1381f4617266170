import re

from gpuq.config import read_settings
from gpuq.lab.default_config import default_config
from gpuq.records.settings import Settings


def read(text, tmp_path):
    (tmp_path / "config.toml").write_text(text)
    return read_settings(tmp_path / "config.toml")


def test_as_written_it_sets_nothing(tmp_path):
    assert not any(section.model_fields_set for _, section in read(default_config(), tmp_path))


def test_every_key_can_be_uncommented_and_then_holds_its_default_or_an_example(tmp_path):
    settings = read(re.sub(r"(?m)^# (\w+ = )", r"\1", default_config()), tmp_path)
    assert not settings.hosts.model_fields_set
    for name, defaults in (pair for pair in Settings() if pair[0] != "hosts"):
        section = getattr(settings, name)
        assert section.model_fields_set == set(type(section).model_fields)
        for key, default in defaults:
            assert getattr(section, key) == default or default in (None, {}, ()), key

"""The daemon as its administrator meets it."""


def test_changes_of_settings_are_logged(make_box):
    box = make_box(jobs={"grace": "5s", "context": "1G"}).start()
    box.configure(jobs={"grace": "soon"})
    box.status()
    box.configure(jobs={"grace": "1m"}, scheduling={"user_quotas": {"*": {"gpus": 2}}}, hosts={"name": "secret"})
    box.status()
    log = box.home.daemon_log.read_text()
    assert "The earlier settings still hold" in log and "is valid again" in log
    assert 'jobs.grace is now "1m"; it was "5s".' in log
    assert 'scheduling.user_quotas."*".gpus is now 2; it was unset.' in log
    assert "hosts.name changed, which takes effect after" in log
    assert "context" not in log and "secret" not in log

from reelfeed import storage


def test_an_entry_is_built_again_only_if_it_is_new_damaged_or_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path))
    assert storage.disk_cached("things", ("a", 1), lambda: b"first") == b"first"
    assert storage.disk_cached("things", ("a", 1), lambda: b"second") == b"first"
    [entry] = tmp_path.rglob("*.memo")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert storage.disk_cached("things", ("a", 1), lambda: b"third") == b"third"
    assert storage.disk_cached("things", ("a", 1), lambda: b"fourth", lambda data: False) == b"fourth"
    assert storage.disk_cached("things", ("a", 2), lambda: b"other") == b"other"


def test_a_home_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "file"))
    assert [storage.disk_cached("things", key, lambda: b"built") for key in "ab"] == [b"built"] * 2
    assert caplog.text.count("REELFEED_HOME") == 1

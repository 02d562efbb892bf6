"""`gradmark init`."""

import tomllib

import pytest

from gradmark.config.scaffold import scaffold


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_only_adds_and_a_second_time_does_nothing(tmp_path, newline):
    (tmp_path / "pyproject.toml").write_bytes(f'\ufeff[project]{newline}name = "é"'.encode())
    (tmp_path / ".gitignore").write_bytes(f"__pycache__{newline}*.log".encode())
    (tmp_path / "suites").mkdir()
    (tmp_path / "suites/softsign.toml").write_text("# mine")
    before = contents(tmp_path)
    list(scaffold(tmp_path))
    after = contents(tmp_path)
    assert all(after[path].startswith(content) for path, content in before.items())
    assert after[tmp_path / "suites/softsign.toml"] == b"# mine"
    assert after[tmp_path / ".gitignore"].decode().split(newline) == [
        "__pycache__",
        "*.log",
        "",
        "/results/",
        "",
    ]
    settings = tomllib.loads((tmp_path / "pyproject.toml").read_text("utf-8-sig"))
    assert settings["project"] == {"name": "é"} and "gradmark" in settings["tool"]
    assert {verb for verb, _ in scaffold(tmp_path)} == {"kept"}
    assert contents(tmp_path) == after


def test_it_leaves_what_it_cannot_extend(tmp_path):
    (tmp_path / "pyproject.toml").write_text("tool = { other = 1 }")
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/softsign.py").touch()
    assert [name for verb, name in scaffold(tmp_path) if verb != "kept"] == [".gitignore"]

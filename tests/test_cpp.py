"""The C++ loader, with the real compiler."""

import os
import signal
import subprocess
import sys
import time

import pytest

from gradmark import BuildError, UnavailableError, load_extension

# Python's C API alone builds in a second. The comment tells the loader that it is a module.
SOURCE = """
// PYBIND11_MODULE
#include <Python.h>
#include "answer.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
PyMODINIT_FUNC PyInit_tiny() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", ANSWER);
  return module;
}
"""
LOAD = "import gradmark, sys; print(gradmark.load_extension('tiny', sys.argv[1]).answer)"


@pytest.fixture
def source(project, monkeypatch):
    """Built by a compiler that logs each build, and stalls while a file `stall` exists."""
    compiler = project.write(
        "compiler",
        f"""\
        #!/bin/sh
        if [ "$1" != --version ]; then
            echo build >> "{project.root}/builds"
            while [ -e "{project.root}/stall" ]; do sleep 0.1; done
        fi
        exec c++ "$@"
        """,
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f'"{compiler}"')
    monkeypatch.setenv("GRADMARK_CACHE", str(project.root / "cache"))
    project.write("answer.h", "#define ANSWER 42")
    return project.write("tiny.cpp", SOURCE)


def builds(source):
    log = source.with_name("builds")
    return len(log.read_text().split()) if log.exists() else 0


def start(source):
    command = [sys.executable, "-c", LOAD, source]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def test_concurrent_first_uses_share_one_build(source):
    users = [start(source) for _ in range(2)]
    assert load_extension("tiny", source).answer == 42
    assert [user.communicate()[0] for user in users] == ["42\n"] * 2
    assert builds(source) == 1


def test_a_killed_build_does_not_block_the_next(source):
    source.with_name("stall").touch()
    with start(source) as user:
        while not builds(source):
            assert user.poll() is None
            time.sleep(0.05)
        os.killpg(user.pid, signal.SIGKILL)
    source.with_name("stall").unlink()
    assert load_extension("tiny", source).answer == 42


def test_a_changed_header_or_flag_builds_again(source):
    assert load_extension("tiny", source).answer == 42
    source.with_name("answer.h").write_text("#define ANSWER VALUE")
    assert [load_extension("tiny", source, flags=[f"-DVALUE={n}"]).answer for n in (1, 2)] == [1, 2]


def test_a_failure_shows_the_compilers_message(source):
    source.with_name("answer.h").write_text("#define ANSWER undeclared_name")
    with pytest.raises(BuildError, match=r"(?s)tiny did not compile.*undeclared_name"):
        load_extension("tiny", source)


def test_no_compiler(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UnavailableError, match="no-such-compiler does not run"):
        load_extension("tiny", source)


@pytest.mark.parametrize("way", ["-isystem", "-iquote", "-include", "CPATH", "macro"])
def test_a_header_counts_however_the_compiler_finds_it(project, source, monkeypatch, way):
    header = project.write("../other #1/value.h", "#define ANSWER 1").resolve()
    including = {"-include": "", "macro": '#define FILE_NAME "value.h"\n#include FILE_NAME'}
    source.with_name("answer.h").write_text(including.get(way, '#include "value.h"'))
    flags = {"-include": [way, str(header)], "CPATH": [], "macro": [f"-I{header.parent}"]}
    flags = flags.get(way, [way, str(header.parent)])
    if way == "CPATH":
        monkeypatch.setenv("CPATH", str(header.parent))
    answers = []
    for value in (1, 1, 2):
        header.write_text(f"#define ANSWER {value}")
        answers.append(
            load_extension("tiny", [source, project.write("last.cpp", "")], flags=flags).answer
        )
    assert (answers, builds(source)) == ([1, 1, 2], 2)

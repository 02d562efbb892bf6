from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradmark import GradmarkError
from gradmark.config.filters import Selection
from gradmark.config.settings import Settings, read_settings
from gradmark.config.suites import expand, read_suites
from gradmark.model.case import Case, Params
from gradmark.model.catalogue import Catalogue, ImplementationEntry, OpEntry, OpFile
from gradmark.project.layout import Project

FILE = OpFile("ops.act", Path("act.py"))
ENTRIES = {name: ImplementationEntry(name, FILE, None, None, (), False) for name in ("a", "fused")}
CATALOGUE = Catalogue({"act": OpEntry("act", FILE, "exact", (), (), frozenset({"beta"}), ENTRIES)})
CLEAN = '[[sweep]]\nop = "act"\nshape = [[128, 1000]]\ndtype = ["float32"]\nparams.beta = [1]\n'


def cases_of(folder, content):
    path = folder / "my suité.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return expand(read_suites(Project(folder), [path.name]), CATALOGUE)


def test_axes_multiply_in_the_order_written(tmp_path):
    text = """
        [[sweep]]
        op = "act"
        implementations = ["fused", "a"]
        shape = [[1, 2], [3]]
        threads = [1, 2]
        params.beta = [0.5, 2]
    """
    assert cases_of(tmp_path, text * 2) == [
        Case("act", name, shape, "float32", "cpu", threads, Params({"beta": beta}))
        for shape in [(1, 2), (3,)]
        for threads in (1, 2)
        for beta in (0.5, 2)
        for name in ("fused", "a")
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("[[128, 1000]]", "[128, 1e3]"),
        CLEAN.replace("[[128, 1000]]", '"128×1000"'),
        CLEAN.replace('["float32"]', '"torch.float32"'),
        CLEAN.replace("float32", "FP32").replace("shape", "Shape"),
        CLEAN.replace("[1]", "1.0"),
        CLEAN.replace("[[sweep]]", "[sweep]"),
    ],
)
def test_a_file_as_people_write_it_gives_the_same_cases(tmp_path, content):
    assert cases_of(tmp_path, content) == cases_of(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shape", "shapes", "sweep 1: unknown key 'shapes'; did you mean 'shape'?"),
        ('"act"', '"acts"', "sweep 1: op: unknown op 'acts'; did you mean 'act'?"),
        ("float32", "flaot32", "sweep 1: dtype: unknown dtype 'flaot32'; did you mean 'float32'?"),
        ("beta", "betta", "sweep 1: params: unknown param 'betta'; did you mean 'beta'?"),
        ("dtype", "implementations", "implementations: unknown implementation 'float32'"),
        ("128", "-1", "sweep 1: shape: [-1, 1000] is not a shape"),
        ("[[128, 1000]]", '["128", "1000"]', "may be one shape or several"),
        ("[[128, 1000]]", '"128x1,000"', "is not a shape"),
        ("[1]", "[" * 20 + "1" + "]" * 20, "nested more than 8 deep"),
        ("[1]", "[" * 5000, "nested too deeply"),
        ("params.beta", "a." * 50_000 + "b", "more than 100 parts"),
        ("[1]", "[1]\n#" + "x" * 2**20, "larger than the limit of 1 MiB"),
        ("[1]", f"{[*range(300)]}\nthreads = {[*range(1, 300)]}", "179,400 cases are more"),
        ("[1]", "[]", "an empty list"),
        ('op = "act"', "", "op: this key is required"),
        ('op = "act"', "op = act", "not valid TOML"),
        ('op = "act"', 'op =\xa0"act"', "op =\\xa0"),
        ("[1]", f"{[*range(400)]}\nthreads = {[*range(1, 400)]}", "more than the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_its_file_key_and_remedy(tmp_path, old, new, message):
    with pytest.raises(GradmarkError) as caught:
        cases_of(tmp_path, CLEAN.replace(old, new))
    assert str(caught.value).startswith("my suité.toml: ")
    assert message in str(caught.value)


VALUES = st.recursive(
    st.sampled_from(
        ['"act"', '"a"', "1", "-1", "0.5", "nan", "inf", "true", '""', "{}", "1979-05-27"]
    ),
    lambda inner: st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]"),
    max_leaves=5,
)
KEYS = ["op", "shape", "dtype", "device", "threads", "implementations", "params", "params.beta"]


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2), st.binary(max_size=2))
def test_any_file_gives_cases_or_a_clear_error(tmp_path, changes, junk):
    table = {"op": '"act"', "shape": "[2, 3]"} | changes
    text = "[[sweep]]\n" + "".join(f"{key} = {value}\n" for key, value in table.items())
    try:
        assert cases_of(tmp_path, text.encode() + b"#" + junk)
    except GradmarkError as error:
        assert str(error).startswith("my suité.toml: ")


def test_includes_may_loop_but_not_nest_without_end(tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.toml").write_text(f'include = "{number + 1}.toml"')
    (tmp_path / "20.toml").write_text(f'include = "19.toml"\n{CLEAN}')
    assert cases_of(tmp_path, 'include = "10.toml"') == cases_of(tmp_path, CLEAN)
    with pytest.raises(GradmarkError, match="nested more than 16 deep"):
        cases_of(tmp_path, 'include = "0.toml"')


def test_filters(tmp_path):
    cases = cases_of(tmp_path, CLEAN.replace("[1]", "[1, 2]"))
    (kept,) = Selection(
        implementations=["fu*"], axes={"dtype": ["fp32"]}, params=["beta=2.0"]
    ).apply(cases)
    assert (kept.implementation, kept.params) == ("fused", Params({"beta": 2}))
    with pytest.raises(GradmarkError, match="did you mean 'fused'"):
        Selection(implementations=["fussed"]).apply(cases)


def test_settings_lie_under_the_options_and_are_checked(project):
    project.write("pyproject.toml", "[tool.gradmark]\ntimeout = 5\nbudget = 2")
    found = read_settings(Project(project.root), timeout=9.0, budget=None)
    assert (found.timeout, found.budget) == (9, 2)
    text = '\ufeff[Tool.Gradmark]\r\nMemory-Limit = "2 GiB"\r\nallocator = "System"'
    project.write("pyproject.toml", text)
    found = read_settings(Project(project.root))
    assert (found.memory_limit, found.allocator) == (2**31, "system")
    project.write("pyproject.toml", "[tool.gradmark]\ntimout = 5")
    with pytest.raises(GradmarkError, match=r"pyproject\.toml.*did you mean 'timeout'"):
        read_settings(Project(project.root))


NAMED = Catalogue({"act": replace(CATALOGUE.ops["act"], dims=("B", "S", "D"))})


def named_cases(folder, lines, catalogue=NAMED):
    (folder / "s.toml").write_text(f'[[sweep]]\nop = "act"\nimplementations = "a"\n{lines}')
    return expand(read_suites(Project(folder), ["s.toml"]), catalogue)


def test_named_sizes_give_the_cases_of_the_lists_of_those_sizes(tmp_path):
    named = named_cases(tmp_path, 'shape = { D = 8, B = 4, S = [512, "2048"] }\nthreshold = "10%"')
    plain = named_cases(tmp_path, "shape = [[4, 512, 8], [4, 2048, 8]]", CATALOGUE)
    assert [each.id for each in named] == [each.id for each in plain]
    assert str(named[0]) == "act/a B=4 S=512 D=8 float32 cpu 1 thread"
    limits = [Settings().threshold_for(named[0], name) for name in ("total_s", "grad_error")]
    assert limits == [0.1, 9] and Settings().threshold_for(plain[0], "total_s") == 0.03


def test_modes_and_autocasts_are_axes_that_leave_the_old_case_as_it_was(tmp_path):
    lines = 'shape = [1, 2, 3]\nmode = ["train", "Inference"]\nautocast = [false, "bf16"]'
    cases = named_cases(tmp_path, lines)
    assert [each.test_id.removeprefix("a-1x2x3-float32-cpu-1t") for each in cases] == [
        "",
        "-autocast=bfloat16",
        "-inference",
        "-inference-autocast=bfloat16",
    ]
    assert [each.store_format for each in cases] == [1, 2, 2, 2]
    assert cases[0].id == Case("act", "a", (1, 2, 3)).id and len({x.id for x in cases}) == 4
    assert Selection(axes={"mode": ["train"], "autocast": ["bf16"]}).apply(cases) == [cases[1]]


@pytest.mark.parametrize(
    ("lines", "catalogue", "words"),
    [
        ("shape = { B = 1, S = 2, DD = 3 }", NAMED, "unknown size 'DD'; did you mean 'D'?"),
        ("shape = { B = 1, S = 2 }", NAMED, "D must be given too"),
        ("shape = { B = 1, S = [2, -1], D = 3 }", NAMED, "S: -1 is not a size"),
        ("shape = [1, 2]", NAMED, "1x2 needs a size for each of B, S, D"),
        ("shape = { B = 1 }", CATALOGUE, "give its Op dims=('B',)"),
        ('shape = 1\nmode = "eval"', CATALOGUE, "unknown mode 'eval'; choose from train, inf"),
        ("shape = 1\nautocast = true", CATALOGUE, "autocast takes one of off, bfloat16, float16"),
        ("shape = 1\nthreshold = 10", CATALOGUE, 'write "10%" or "1000%"'),
        ("shape = 1\nthreshold = 0", CATALOGUE, "threshold: expected a share above 0"),
    ],
)
def test_a_mistake_in_a_sweeps_newer_keys(tmp_path, lines, catalogue, words):
    with pytest.raises(GradmarkError, match=r"s\.toml: sweep 1: ") as caught:
        named_cases(tmp_path, lines, catalogue)
    assert words in str(caught.value)

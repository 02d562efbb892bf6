"""The ops as someone who only trains with them meets them."""

import re
import runpy

from support.projects import CHECKOUT, python


def test_without_a_compiler_it_falls_back_and_says_so_once(tmp_path):
    done = python(
        """
        import sys, warnings, torch
        warnings.simplefilter("always")
        from gradmark.ops.sorting import soft_rank, soft_sort
        from gradmark.ops.surrogate import gauss_max
        x = torch.tensor([5.0, 1.0, 3.0])
        print(soft_rank(x).tolist(), soft_sort(x, "l2", 0.1).tolist(), gauss_max(x, 2.0).tolist())
        print("pandas" in sys.modules)
        try:
            soft_rank(x, implementation="cpp")
        except RuntimeError as error:
            print(error)
        """,
        CXX=str(tmp_path / "absent"),
    )
    values, has_pandas, refusal = done.stdout.splitlines()
    assert values == "[3.0, 1.0, 2.0] [1.0, 3.0, 5.0] [5.0, 2.0, 3.0]"
    assert has_pandas == "False"
    assert refusal.startswith("no C++ compiler")
    assert done.stderr.count("falls back from cpp") == 1


def test_importing_gradmark_loads_nothing_heavy():
    done = python("import sys, gradmark; gradmark.Op; print({'torch', 'pandas'} & {*sys.modules})")
    assert done.stdout == "set()\n"


def test_history_needs_no_import_of_its_own():
    done = python("import gradmark; print(gradmark.history.detect_steps([1] * 20 + [2] * 5))")
    assert done.stdout == "[20]\n", done.stderr


def test_the_spearman_example_learns(capsys):
    runpy.run_path(str(CHECKOUT / "examples" / "spearman.py"), run_name="__main__")
    scores = [float(each) for each in re.findall(r"correlation +(\S+)", capsys.readouterr().out)]
    assert scores[0] < 0.5
    assert scores[-1] > 0.9

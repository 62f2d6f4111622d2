"""A saved result is reused until code that it came from changes."""

import importlib
import json
import os
import shutil
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest

from mechicl import UserError, plugins
from mechicl.scheduling import Job, Scheduler
from mechicl.stamps import digest, is_current, write_stamped
from mechicl.sweep import Sweep
from mechicl.tasks import FunctionClass

FUNCTION = """
from mechicl.tasks import FunctionClass

class Mine(FunctionClass):
    def shapes(self, dim):
        return {"w": (1, dim)}

    def apply(self, xs, parameters):
        return (xs * parameters["w"]).sum(-1)

    def error_scale(self, *_):
        from my_helper import SCALE
        return SCALE
"""
SWEEP = """
steps = 2
batch_size = 4
task = { function = "mine", points = 4 }
model = { layers = 1, width = 8 }
grid.seed = [0, 1]
evaluate.prompts = 8
"""
EXPERIMENT = """
import pandas as pd
from mechicl.experiments import Experiment

def study(bench):
    from my_helper import SCALE
    return pd.DataFrame({"scale": [SCALE]})

EXPERIMENTS = [Experiment("mine", "Mine", study, lambda table: [])]
"""


def forget_users_code():
    """As a new process would have."""
    plugins.LOADED.clear()
    FunctionClass.kinds.pop("mine", None)
    for name in ("my_helper", "my_function"):
        sys.modules.pop(name, None)
    sys.path[:] = [entry for entry in sys.path if not Path(entry, "my_helper.py").exists()]
    importlib.invalidate_caches()


def set_scale(scale):
    Path("my_helper.py").write_text(f"SCALE = {scale}")


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plugins, "LOADED", {})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    set_scale(1)
    for name, text in {"my_function.py": FUNCTION, "grid.toml": SWEEP, "e.py": EXPERIMENT}.items():
        Path(name).write_text(text)
    yield
    forget_users_code()


def dates(pattern):
    return [path.stat().st_mtime_ns for path in sorted(Path().rglob(pattern))]


@pytest.mark.parametrize("route", ["plugin", "plugin, in workers", "import"])
def test_a_sweep_measures_again_when_a_lazily_imported_file_changes(cli, tmp_path, route):
    def errors():
        forget_users_code()
        flags = ["--device=cpu", f"--workers={2 if 'workers' in route else 1}", "--json"]
        if route == "import":
            sys.path.append(str(tmp_path))
            importlib.import_module("my_function")
        else:
            flags.append("--plugin=my_function.py")
        return [row["error"] for row in json.loads(cli("sweep", "grid.toml", *flags))]

    first, written = errors(), dates("scores-*.csv")
    Path("unrelated.py").write_text("")
    assert (errors(), dates("scores-*.csv")) == (first, written)
    set_scale(4)
    assert errors() == pytest.approx([error / 4 for error in first], rel=1e-4)


def test_a_class_in_a_script_or_a_notebook(monkeypatch):
    def error(scale, file=None):
        source, main = FUNCTION.replace("return SCALE", f"return {scale}"), ModuleType("__main__")
        source = source.replace("from my_helper import SCALE", "")
        main.__spec__ = ModuleSpec("__main__", None)
        if file:
            main.__file__ = file
            Path(file).write_text(source)
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(source, vars(main))
        return Sweep.read("grid.toml").run(Scheduler("out", 1, "cpu"))[0]["error"][0]

    cases = [(1, None), (2, None), (3, "script.py"), (4, "script.py"), (5, "other.py"), (6, None)]
    unscaled = [scale * error(scale, file) for scale, file in cases]
    assert unscaled == pytest.approx([unscaled[0]] * 6, rel=1e-4)


def test_reproduce_measures_again_and_follows_a_copied_folder(cli, tmp_path, monkeypatch):
    def scale():
        forget_users_code()
        cli("reproduce", "e.py", "--scale=smoke")
        return pd.read_csv("reproduction/smoke/tables/mine.csv")["scale"].item()

    first, written = scale(), dates("mine.csv")
    assert (first, scale(), dates("mine.csv")) == (1, 1, written)
    set_scale(2)
    assert scale() == 2
    shutil.copytree(tmp_path, tmp_path / "copy", ignore=shutil.ignore_patterns("copy"))
    monkeypatch.chdir("copy")
    set_scale(3)
    assert scale() == 3


def test_code_that_is_older_than_its_file_gives_no_result():
    plugins.load("my_function.py")
    sweep, scheduler = Sweep.read("grid.toml"), Scheduler("out", 1, "cpu")
    first = sweep.run(scheduler)[0]["error"]
    set_scale(4)
    table, failures = sweep.run(scheduler)
    assert table.empty
    assert ["my_helper.py changed after it" in reason for reason in failures.values()] == [True] * 2
    importlib.reload(sys.modules["my_helper"])
    assert sweep.run(scheduler)[0]["error"].tolist() == pytest.approx(first / 4, rel=1e-4)


def test_a_file_edited_during_the_job_is_not_taken_for_what_ran(tmp_path):
    def work(_):
        scale = importlib.import_module("my_helper").SCALE
        time.sleep(0.02)  # files are dated by a coarse clock
        set_scale(2)
        write_stamped(tmp_path / "table.csv", str(scale), made_from)

    sys.path.append(str(tmp_path))
    made_from = digest([])
    assert "changed after it was loaded" in Job(("table",), work)("cpu")["table"]


def test_a_module_of_the_same_name_elsewhere_is_other_code(tmp_path):
    sys.path.append(str(tmp_path))
    importlib.import_module("my_helper")
    write_stamped(tmp_path / "table.csv", "1", digest([]))
    forget_users_code()
    assert is_current(tmp_path / "table.csv", digest([]))
    Path("other").mkdir()
    Path("other/my_helper.py").write_text("SCALE = 2")
    sys.path.append(str(tmp_path / "other"))
    assert not is_current(tmp_path / "table.csv", digest([]))


def test_a_users_package_that_is_installed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("site.getusersitepackages", lambda: str(tmp_path))
    sys.path.append(str(tmp_path))
    importlib.import_module("my_helper")
    write_stamped(tmp_path / "table.csv", "1", digest([]))
    assert is_current(tmp_path / "table.csv", digest([]))
    os.utime("my_helper.py", (0, 0))
    assert not is_current(tmp_path / "table.csv", digest([]))


def test_other_inputs_other_code_or_damage_end_a_stamp(tmp_path, monkeypatch):
    table, made_from = tmp_path / "table.csv", digest([1], with_plugins=False)
    assert not is_current(table, made_from)
    write_stamped(table, "1", made_from)
    assert is_current(table, made_from)
    assert not is_current(table, digest([2], with_plugins=False))
    monkeypatch.setattr("mechicl.stamps._own_code", lambda: "another release")
    assert not is_current(table, digest([1], with_plugins=False))
    for path in (table, table.with_suffix(".inputs")):
        write_stamped(table, "1", made_from)
        path.write_text("2")
        assert not is_current(table, made_from)


def test_a_plugin_in_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("sweep", "grid.toml", "--plan", "--plugin=~/my_function.py", "--plugin=~/e.py")
    assert sys.path.count(str(tmp_path)) == 1
    with pytest.raises(UserError, match="no plugin file"):
        plugins.load("~nobody-of-that-name/x.py")

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from helpers import ROOT


def list_imports():
    for path in (ROOT / "outcore").rglob("*.py"):
        for each in ast.walk(ast.parse(path.read_text())):
            if isinstance(each, ast.Import):
                yield from (alias.name for alias in each.names)
            elif isinstance(each, ast.ImportFrom):
                yield each.module
            elif isinstance(each, ast.Call) and getattr(each.func, "id", "") == "require":
                yield from (name.value for name in each.args[:1] if isinstance(name, ast.Constant))


def test_every_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {canonicalize_name(Requirement(each).name) for texts in lists for each in texts}
    owners = packages_distributions()
    modules = {name.partition(".")[0] for name in list_imports()} - sys.stdlib_module_names
    undeclared = {
        m for m in modules if not declared & {*map(canonicalize_name, owners.get(m, [m]))}
    }
    # The first is an extra of Dask's. The second is imported only inside IPython itself.
    assert undeclared == {"distributed", "IPython"}

import ast
import sys

import pytest

from support import ROOT, run

FORBIDDEN = {
    "ctaod_core": {"ray", "mlflow", "optuna", "ctaod_platform", "ctaod_dashboards", "jobs"},
    "dashboards": {"ray", "ctaod_platform", "jobs"},
    "platform": {"jobs", "_checkout"},
    "jobs": {"ctaod_core", "ctaod_dashboards"},
}


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert not [
        (file, name) for file in files for name in imported_packages(file) if name in FORBIDDEN[folder]
    ]


def test_the_platform_folder_does_not_hide_the_standard_module():
    assert not (ROOT / "platform" / "__init__.py").exists()


def test_the_library_and_the_adapt_command_import_without_the_optional_packages():
    program = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "optuna", "transformers", "imagecorruptions", "hotcoco"]))
import ctaod_core, ctaod_platform.commands.adapt
names = [module.name for module in pkgutil.walk_packages(ctaod_core.__path__, "ctaod_core.")]
print(len([importlib.import_module(name) for name in names if ".kernels." not in name]))
"""
    assert int(run([sys.executable, "-c", program]).stdout) > 40

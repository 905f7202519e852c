"""Says what of the repository is installed, which pyproject.toml could only list package by package."""

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

FOLDERS = ("actors", "cluster", "common", "envs", "jobs", "rewards", "sandbox", "tasks")


class BuildWithoutLooseScripts(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        modules = super().find_package_modules(package, package_dir)
        return [module for module in modules if package != "repairgym" or module[1] == "__init__"]


found = find_namespace_packages(include=[*FOLDERS, *(f"{folder}.*" for folder in FOLDERS)])
setup(packages=["repairgym", *(f"repairgym.{name}" for name in found)], cmdclass={"build_py": BuildWithoutLooseScripts})

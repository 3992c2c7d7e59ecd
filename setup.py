"""Builds the native core where a compiler exists. Without one the install still succeeds."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

core = Extension(
    "strata_tiers.native.core",
    sources=sorted(glob("native/*.cpp")),
    depends=sorted(glob("native/*.h")),
    extra_compile_args=["-std=c++17", "-O3", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    optional=True,
)

setup(
    packages=[*find_packages(include=["strata_tiers*"]), "strata_tiers.native"],
    package_dir={"strata_tiers": "strata_tiers", "strata_tiers.native": "native"},
    package_data={
        "strata_tiers": ["py.typed"],
        "strata_tiers.serve.page": ["*.html", "*.css", "*.js"],
        "strata_tiers.native": ["*.cu", "*.h"],
    },
    include_package_data=False,
    ext_modules=[] if sys.platform == "win32" else [core],
)

"""A program written against a release works in every later one. So a line of public_surface.txt never goes."""

import argparse
import inspect
import re
from pathlib import Path

import click
import pytest

pytest.importorskip("transformers")

import strata_tiers
from strata_tiers import prometheus
from strata_tiers.cli import commands
from strata_tiers.engines import hosted
from strata_tiers.engines import transformers as adapter
from strata_tiers.engines.vllm import startup

MADE_BY_THE_CACHE = {"LiveSequence", "Parked", "Restored", "StepPlan", "StreamingCache", "Turn"}


def arguments(name, function):
    for index, (argument, spec) in enumerate(inspect.signature(function).parameters.items()):
        if argument != "self" and not argument.startswith("_"):
            place = "keyword" if spec.kind in (spec.KEYWORD_ONLY, spec.VAR_KEYWORD) else f"position {index}"
            suffix = "" if spec.default is spec.empty else ", optional"
            yield f"{name}({argument}) {place}{suffix}"


def members(name, kind):
    yield name
    if name not in MADE_BY_THE_CACHE and not issubclass(kind, Exception):
        yield from arguments(name, kind)
    for member in {*vars(kind), *vars(kind).get("__annotations__", ())}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            function = getattr(kind, member, None)
            if inspect.isroutine(function):
                yield from arguments(f"{name}.{member}", function)


def surface():
    """The lines that public_surface.txt should have."""
    for module in (strata_tiers, adapter, prometheus):
        for name in module.__all__:
            yield from members(name, getattr(module, name))
    for name, command in commands.commands.items():
        yield from (f"strata-tiers {name} {each.opts[0]}" for each in command.params if isinstance(each, click.Option))
    parser = argparse.ArgumentParser(add_help=False)
    strata_tiers.Config.add_arguments(parser)
    yield from (f"engine flag {flag}" for flag in re.findall(r"--[\w-]+", parser.format_usage()))
    yield from (f"StrataTier setting {name}" for name in (*hosted.SETTINGS, *startup._FILE_TIER_SETTINGS))
    yield from (f"StrataStorage setting {name}" for name in hosted.SETTINGS)


def test_the_public_surface_is_what_was_promised():
    promised = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())
    present = set(surface())
    assert sorted(promised - present) == [], "these would break programs"
    assert sorted(present - promised) == [], "add these to public_surface.txt, if they are to be kept for good"

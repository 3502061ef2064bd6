import doctest
import inspect
import re

import pytest
import torch

import ssm_flops
from ssm_flops.hook import FlopsHook

PUBLIC = {name: getattr(ssm_flops, name) for name in ssm_flops.__all__ if callable(getattr(ssm_flops, name))}


def unexplained(thing):
    try:
        names = set(inspect.signature(thing).parameters) - {"self"}
    except ValueError:  # an exception's
        return set()
    return names - set(re.findall(r"\w+", inspect.getdoc(thing) or ""))


@pytest.mark.parametrize("name", [*PUBLIC, "FlopsHook"])
def test_every_argument_is_explained_and_the_example_runs(name, scratch_table):
    thing = PUBLIC.get(name, FlopsHook)
    assert not unexplained(thing)
    if name in PUBLIC and inspect.isclass(thing):
        methods = [getattr(thing, member) for member in vars(thing) if not member.startswith("_")]
        for method in filter(inspect.isroutine, methods):
            assert method.__doc__ and not unexplained(method), method
    example = doctest.DocTestParser().get_doctest(thing.__doc__, {**PUBLIC, "torch": torch}, name, None, None)
    assert example.examples and not doctest.DocTestRunner().run(example).failed

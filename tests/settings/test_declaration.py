"""What follows from a setting's declaration, and the listings that must agree with it."""

import dataclasses
import inspect
import math
import typing
from types import NoneType

import numpy as np
import pytest

import forerun
from forerun import ForerunError
from forerun.decoding.sampling import Sampling
from forerun.settings.call import SETTINGS, Options, Settings, checked, resolve_options
from forerun.settings.declaration import declared
from forerun.settings.fields import FIELDS
from forerun.settings.load import LoadOptions, Name

DECLARED = SETTINGS | declared(LoadOptions)
NUMBERS = [name for name, setting in DECLARED.items() if setting.kind in (int, float)]


def test_every_keyword_is_declared_and_has_a_typed_attribute():
    assert SETTINGS.keys() == Settings.__annotations__.keys()
    typed = typing.get_type_hints(Options) | typing.get_type_hints(Sampling)
    required = {each.name for each in dataclasses.fields(Options) if each.default is dataclasses.MISSING}
    assert SETTINGS.keys() == (required - {"sampling"}) | typing.get_type_hints(Sampling).keys()
    for name, setting in SETTINGS.items():
        if setting.check is None:
            kind = str if setting.choices else setting.kind
            assert typed[name] == (kind | NoneType if setting.default is None and name != "seed" else kind)


def test_a_call_with_no_settings_gets_the_declared_defaults():
    options = resolve_options({}, {}, 10)
    assert options.sampling == Sampling()
    for name, setting in SETTINGS.items():
        if hasattr(options, name) and name != "seed":
            assert getattr(options, name) == setting.default


def test_load_has_the_declared_options_with_their_types_and_defaults():
    parameters = dict(inspect.signature(forerun.load).parameters)
    del parameters["draft"]
    # `load` takes a file, and the options hold its text.
    hints = typing.get_type_hints(LoadOptions) | {"chat_template": Name | None}
    assert {name: each.annotation for name, each in parameters.items()} == hints
    assert all(parameters[name].default == each.default for name, each in declared(LoadOptions).items())


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_may_be_numpys_but_no_boolean_and_nothing_out_of_range(name):
    setting = DECLARED[name]
    good = min(setting.high, setting.low + 1)
    value = setting.checked(name, np.int64(good) if setting.kind is int else np.float64(good))
    assert (value, type(value)) == (good, setting.kind)
    for bad in (True, np.True_, "1", math.nan, setting.low - (not setting.above), setting.high + 1):
        with pytest.raises(ForerunError, match=rf"^{name} is .*, but must be a .*{setting.low}[^\n]*$"):
            setting.checked(name, bad)


@pytest.mark.parametrize("name", [name for name, setting in DECLARED.items() if name != "audio"])
def test_a_value_of_another_type_is_refused_by_name(name):
    with pytest.raises(ForerunError, match=f"^{name} is <object"):
        DECLARED[name].checked(name, object())


def test_no_two_settings_share_a_field():
    for name, setting in SETTINGS.items():
        for field in filter(None, (name * setting.has_field, setting.config_name, *setting.aliases.split())):
            assert FIELDS[field].setting == name


def test_none_is_the_same_as_leaving_a_setting_out():
    assert checked(dict.fromkeys(SETTINGS)) == {}

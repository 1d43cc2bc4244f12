"""What the patches share: the names that they rely on, and the override of a module's forward."""

import pkgutil
from concurrent.futures import ThreadPoolExecutor
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from warpfit._hf import names, patching

METHODS = (
    *(names.SAMPLING_LOOP, names.PREPARE_CACHE, names.PREPARE_INPUTS, names.UPDATE_ARGUMENTS),
    *(names.MAY_COMPILE, *names.OTHER_LOOPS, *names.HARMLESS_METHODS),
)
MASKS = names.FIND_PACKED, names.CAUSAL_MASK, names.WINDOW_MASK, names.PACKED_MASK, names.AND_MASKS


def test_the_installed_transformers_has_every_place_that_is_patched():
    places = [names.ATTENTION_FUNCTIONS, names.MASK_BUILDERS]
    places += [f"transformers:{names.GENERATION}.{name}" for name in METHODS]
    places += [f"{names.MASKING}:{name}" for name in MASKS]
    places += [f"{names.LOSSES}:{name}" for name in (names.LOSS_TABLE, names.CAUSAL_LOSS)]
    places += [f"transformers.cache_utils:{name}" for name in names.KEY_VALUE_LAYERS]
    for place in places:
        pkgutil.resolve_name(place)
    assert transformers.PreTrainedModel is names.model_base_class()


def test_a_function_is_wrapped_once_and_a_missing_one_never():
    def doubled(stock):
        return patching.wraps(stock)(lambda: 2 * stock())

    owner = SimpleNamespace(one=lambda: 1)
    for name in ("one", "one", "gone"):
        patching.replace(owner, name, doubled)
    assert owner.one() == 2
    assert not hasattr(owner, "gone")


def test_an_override_holds_for_its_own_thread_and_outlasts_another_s():
    module, x = nn.Identity(), torch.ones(())

    def elsewhere():
        before = module(x)
        with patching.overridden({module: lambda _, x: 3 * x}):
            return before, module(x)

    with patching.overridden({module: lambda _, x: 2 * x}), ThreadPoolExecutor(1) as pool:
        assert pool.submit(elsewhere).result() == (1, 3)
        with patching.overridden({}):
            assert module(x) == 2
        assert not patching.has_own_forward(module)
    assert "forward" not in vars(module)


def test_an_override_restores_an_instance_s_own_forward_after_an_error():
    module = nn.Identity()
    own = module.forward = MethodType(nn.Identity.forward, module)
    assert not patching.has_own_forward(module)
    with pytest.raises(ZeroDivisionError), patching.overridden({module: lambda _, x: 1 / x}):
        module(0)
    assert module.forward is own

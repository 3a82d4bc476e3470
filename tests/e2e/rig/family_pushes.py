"""The pushes that every family is tested with."""

import contextlib

import pytest

import moiety
from rig.adapters import random_peft_model
from rig.engine import serve
from rig.models import load_model, tiny_model

EVERY_PROJECTION = ("attention", "mlp", "experts", "router", "embedding", "head")


def refused(cause):
    return pytest.raises(moiety.Error, match=cause)


@contextlib.contextmanager
def engine_after_pushes(name, assert_serves):
    """Yields a client and the adapter that it pushed from memory, before it pushed another base from a folder.

    After each push, `assert_serves` gets the client, and the models in memory by their adapter's name or None.
    """
    first, second = tiny_model(name), tiny_model(name, seed=1)
    policy = random_peft_model(load_model(first), EVERY_PROJECTION)
    with serve(first) as client:
        client.push_adapter("policy", policy)
        assert_serves(client, {None: load_model(first), "policy": policy})

        client.push_weights(second)
        assert_serves(client, {None: load_model(second)})
        with refused("base weights are not the engine's"):
            client.push_adapter("policy", policy)
        yield client, policy

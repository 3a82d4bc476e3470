"""The router of a pool, without engines."""

import collections
import random
from typing import NamedTuple

import pytest

from moiety.pool.routing import Router, Work


class Engine(NamedTuple):
    address: str
    max_running: int = 64


ENGINES = [Engine(f"host-{number}:50051") for number in range(4)]


def assign(router, prompts, samples=1, engines=ENGINES, key=""):
    return router.assign([Work(prompt, key, samples, engines) for prompt in prompts])


def tokens(rng, count):
    return rng.choices(range(100_000), k=count)


@pytest.mark.parametrize("question_length", [1, 5, 40])
def test_a_shared_system_prompt_does_not_draw_prompts_to_one_engine(question_length):
    rng, router = random.Random(0), Router()
    system = tokens(rng, 1000)
    chosen = [assign(router, [system + tokens(rng, question_length)], samples=8)[0] for _ in range(16)]
    assert collections.Counter(chosen) == dict.fromkeys(ENGINES, 4)


@pytest.mark.parametrize("seed", range(5))
def test_turns_follow_their_episode_even_if_the_template_respells_the_last_tokens(seed):
    rng, router = random.Random(seed), Router()
    chats = [tokens(rng, rng.randint(17, 200)) for _ in range(40)]
    homes = assign(router, chats)
    for _ in range(4):
        for home in homes:
            router.release(home, 1)
        chats = [chat[: len(chat) - rng.randint(0, 8)] + tokens(rng, rng.randint(16, 50)) for chat in chats]
        order = rng.sample(range(40), 40)
        assert assign(router, [chats[number] for number in order]) == [homes[number] for number in order]


def test_equal_prompts_go_together_and_load_follows_capacity():
    rng, engines = random.Random(0), [Engine("small", 32), Engine("large", 96)]
    prompts = [tokens(rng, 10) for _ in range(16)]
    chosen = assign(Router(), prompts * 4, engines=engines)
    assert chosen == chosen[:16] * 4
    assert collections.Counter(chosen) == {engines[0]: 16, engines[1]: 48}


def test_prompts_leave_an_engine_that_is_far_busier_or_has_no_cache_of_them():
    rng = random.Random(0)
    prompts = [tokens(rng, 30) for _ in range(256)]
    for key, least_moved in [("", 80), ("other weights", 128)]:
        router = Router()
        assign(router, prompts, engines=ENGINES[:1])
        router.release(ENGINES[0], 256)
        assert least_moved <= assign(router, prompts, engines=ENGINES[:2], key=key).count(ENGINES[1]) <= 128


def test_idle_pools_in_several_processes_agree_on_a_prompt_but_spread_different_ones():
    prompts = [[token] for token in range(100)]
    chosen = [assign(Router(), [prompt])[0] for prompt in prompts]
    assert chosen == [assign(Router(), [prompt], engines=ENGINES[::-1])[0] for prompt in prompts]
    assert min(map(chosen.count, ENGINES)) >= 15

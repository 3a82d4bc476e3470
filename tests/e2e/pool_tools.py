"""What the pool's tests share: engines that can be killed and started again, and one engine to compare with."""

import moiety
from rig.engine import random_requests, serve
from rig.models import tiny_model

FAMILY = "olmoe"
PROMPTS = [request["prompt_token_ids"] for request in random_requests(8, lengths=(20, 50))]
FIELDS = dict(max_tokens=6, ignore_eos=True, seed=5)


def start(*flags, model=None):
    return serve(model or tiny_model(FAMILY), "single", "--deterministic", *flags, quiet=True)


class Engine:
    """`client` bypasses the pool."""

    def __init__(self, *flags):
        self._flags = flags
        self.client = start(*flags)
        self.address = self.client.address

    def kill(self):
        self.client.process.kill()
        self.client.process.wait()

    def restart(self, *flags, model=None):
        self.kill()
        self.client.close()
        self.client = start(*self._flags, *flags, "--port", self.address.rpartition(":")[2], model=model)

    def finished(self):
        return self.client.status().finished_samples


def contents(samples):
    """Under --deterministic these are equal, bit for bit, on any engine with the same weights."""
    fields = "id index token_ids logprobs versions finish_reason prompt_logprobs top_token_ids text".split()
    return [[getattr(sample, field) for field in fields] for sample in samples]


def serving(pool, engines, alone, **fields):
    """Checks the pool's samples against those of one engine, and says for each engine whether it computed any."""
    fields = FIELDS | fields
    before = [engine.finished() for engine in engines]
    assert contents(pool.generate(PROMPTS, **fields)) == contents(alone.generate(PROMPTS, **fields))
    return [engine.finished() > count for engine, count in zip(engines, before, strict=True)]


def left_out(pool: moiety.Pool):
    return [engine.left_out for engine in pool.engines()]

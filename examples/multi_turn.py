"""Multi-turn episodes whose tokens are exactly those that the model read and wrote.

An episode is one list of tokens that only grows. Rendering the history again could change earlier tokens, which would
train the model on tokens that it never sampled, and would miss the prefix cache.

    python examples/multi_turn.py
"""

import argparse
import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import transformers

import moiety
from moiety import bundled
from moiety.bundled import task

Messages = list[dict[str, Any]]
# Gets the model's reply, and returns the messages that follow it: none if the episode is over.
Environment = Callable[[str], Messages]

# The bundled model's own template keeps only the last message.
BUNDLED_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.content + eos_token if message.role == 'assistant' else bos_token + message.content }}"
    "{% endfor %}"
)


@dataclass
class Episode:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)  # None where the model did not sample: the loss mask.
    turns: list[moiety.Sample] = field(default_factory=list)  # With each turn's versions and finish_reason.

    def add_given(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self.logprobs += [None] * len(token_ids)

    def add_sampled(self, sample: moiety.Sample) -> None:
        self.token_ids += sample.token_ids
        self.logprobs += sample.logprobs
        self.turns.append(sample)


def tokens_after_reply(tokenizer: Any, last_token: int, messages: Messages) -> list[int]:
    """What the chat template puts between a reply, which ended with `last_token`, and the model's next one."""
    mark = "REPLY-MARK"
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}, *messages]
    _, found, rest = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).partition(mark)
    if not found:
        raise ValueError("the chat template leaves out the model's earlier replies")
    ids: list[int] = tokenizer.encode(rest, add_special_tokens=False)
    if ids[:1] == [last_token]:  # The model has written the end of its turn itself.
        return ids[1:]
    if (end := tokenizer.added_tokens_decoder.get(last_token)) and end.special:
        raise ValueError(
            f"the model ended its turn with {end.content!r}, but the chat template goes on with {rest[:40]!r}, so the "
            "turn would end twice; adapt tokens_after_reply to this model"
        )
    return ids


async def play(
    engine: moiety.AsyncClient, tokenizer: Any, messages: Messages, environment: Environment, **fields: Any
) -> Episode:
    """Runs an episode until the environment ends it, or a turn is cut short by `max_tokens` or by the context."""
    episode = Episode()
    episode.add_given(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    ends = [tokenizer.eos_token_id]
    while True:
        [sample] = await engine.generate([episode.token_ids], stop_token_ids=ends, fit_context=True, **fields)
        episode.add_sampled(sample)
        if sample.finish_reason != "stop":
            return episode
        messages = environment(tokenizer.decode(sample.token_ids, skip_special_tokens=True))
        if not messages:
            return episode
        episode.add_given(tokens_after_reply(tokenizer, sample.token_ids[-1], messages))


class Quiz:
    """An environment that asks a few questions, and counts the right answers."""

    def __init__(self, seed: int, questions: int = 3) -> None:
        rng = random.Random(seed)
        self._problems = [task.draw(rng) for _ in range(questions)]
        self.reward = 0

    def ask(self) -> Messages:
        return [{"role": "user", "content": problem.question} for problem in self._problems[:1]]

    def __call__(self, reply: str) -> Messages:
        problem = self._problems.pop(0)
        self.reward += reply.strip() in (problem.english, problem.french)
        return self.ask()


async def play_quizzes(address: str, tokenizer: Any, count: int) -> list[tuple[Episode, int]]:
    """Episodes with their rewards. None waits for another's turn, so the engine's batch stays full."""
    quizzes = [Quiz(seed) for seed in range(count)]
    async with moiety.AsyncClient(address) as engine:
        games = (play(engine, tokenizer, quiz.ask(), quiz, max_tokens=64, seed=i) for i, quiz in enumerate(quizzes))
        episodes = await asyncio.gather(*games)
    return [(episode, quiz.reward) for episode, quiz in zip(episodes, quizzes, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Play multi-turn episodes, keeping their exact tokens.")
    parser.add_argument("--model", help="a chat model's folder or hub id; default: the bundled model")
    parser.add_argument("--episodes", type=int, default=16)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model or bundled.MODEL)
    if args.model is None:
        tokenizer.chat_template = BUNDLED_TEMPLATE
    with moiety.launch(args.model or bundled.MODEL, args=["--max-model-len", "512"], quiet=True) as engine:
        played = asyncio.run(play_quizzes(engine.address, tokenizer, args.episodes))
    for episode, reward in played:
        cached = sum(turn.cached_tokens for turn in episode.turns)
        print(f"reward {reward}, {cached} cached tokens: {tokenizer.decode(episode.token_ids)!r}")


if __name__ == "__main__":
    main()

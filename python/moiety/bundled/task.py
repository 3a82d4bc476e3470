"""Generated questions with checkable answers: sums, counting, reversing and sorting, in three styles."""

import random
import zlib
from dataclasses import dataclass
from typing import Literal

Style = Literal["plain", "french", "shout"]
STYLES: tuple[Style, ...] = ("plain", "french", "shout")

_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()
_NOMBRES = "zéro un deux trois quatre cinq six sept huit neuf dix onze douze".split()
_ANIMALS = "cat dog owl fox wolf bear duck horse cow goat mouse rabbit".split()
_ANIMAUX = "chat chien hibou renard loup ours canard cheval vache chèvre souris lapin".split()


@dataclass(frozen=True)
class Problem:
    question: str
    english: str
    french: str

    def answer(self, style: Style = "plain") -> str:
        return {"plain": self.english, "french": self.french, "shout": self.english.upper().replace(".", "!")}[style]


def _say(words: list[str], indices: list[int]) -> str:
    return " ".join(words[i] for i in indices)


def _sum(rng: random.Random) -> Problem:
    a, b = rng.randint(0, 6), rng.randint(0, 6)
    return Problem(
        f"What is {_NUMBERS[a]} plus {_NUMBERS[b]}?",
        f"Well, {_NUMBERS[a]} plus {_NUMBERS[b]} is {_NUMBERS[a + b]}.",
        f"Alors, {_NOMBRES[a]} et {_NOMBRES[b]} font {_NOMBRES[a + b]}.",
    )


def _count(rng: random.Random) -> Problem:
    first, last = sorted(rng.sample(range(len(_NUMBERS)), 2))
    run = list(range(first, last + 1))
    return Problem(
        f"Count from {_NUMBERS[first]} to {_NUMBERS[last]}.",
        f"Counting: {_say(_NUMBERS, run)}.",
        f"Comptons: {_say(_NOMBRES, run)}.",
    )


def _reverse(rng: random.Random) -> Problem:
    picks = rng.sample(range(len(_ANIMALS)), rng.randint(3, 5))
    return Problem(
        f"Reverse {_say(_ANIMALS, picks)}.",
        f"Backwards: {_say(_ANIMALS, picks[::-1])}.",
        f"Inversés: {_say(_ANIMAUX, picks[::-1])}.",
    )


def _sort(rng: random.Random) -> Problem:
    picks = rng.sample(range(len(_NUMBERS)), rng.randint(3, 5))
    return Problem(
        f"Sort {_say(_NUMBERS, picks)}.",
        f"Sorted: {_say(_NUMBERS, sorted(picks))}.",
        f"Triés: {_say(_NOMBRES, sorted(picks))}.",
    )


def draw(rng: random.Random, *, held_out: bool = False) -> Problem:
    """A random problem.

    A tenth of the lists to sort or reverse were held out of training, and `held_out` draws only from those. There are
    so few sums and counts that the model was trained on all of them.
    """
    kind = rng.choice((_sum, _count, _reverse, _sort))
    while True:
        problem = kind(rng)
        if kind in (_sum, _count) or (zlib.crc32(problem.question.encode()) % 10 == 0) == held_out:
            return problem

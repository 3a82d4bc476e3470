import random

import pytest

from moiety.gateway.stop_strings import StopStrings


@pytest.mark.parametrize("include", [False, True])
def test_stop_strings_do_not_depend_on_the_chunks(include):
    rng = random.Random(2)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=20))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 3))]
        expected = text
        if end := next((i for i in range(21) if text[:i].endswith(tuple(stops))), None):
            expected = text[: end if include else end - max(len(s) for s in stops if text[:end].endswith(s))]
        scanner, passed, at = StopStrings(stops, include=include), "", 0
        while at < len(text) and scanner.found is None:
            passed += scanner.add(text[at : (at := at + rng.randint(0, 4))])
            assert any(stop.startswith(scanner.held) for stop in [*stops, ""])
        assert passed + scanner.held == expected

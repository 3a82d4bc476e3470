"""A small trained mixture-of-experts model, with a draft head and two adapters, for the demo, examples and tests.

`examples/train_bundled_model.py` makes these files; `task` generates questions that the model can answer.
"""

from pathlib import Path

MODEL = Path(__file__).parent / "model"
FRENCH_ADAPTER = Path(__file__).parent / "french"  # Answers in French. Targets attention and the routed experts.
SHOUT_ADAPTER = Path(__file__).parent / "shout"  # Answers in capitals. Targets attention only.

"""The entry point of `python -m moiety`."""

import sys

from moiety.cli import main

# No command needs PyTorch. Marking it as absent keeps transformers from spending seconds to import it for a tokenizer.
sys.modules["torch"] = None  # type: ignore[assignment]
sys.exit(main())

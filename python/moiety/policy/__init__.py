"""Checks that an engine serves the trainer's policy (see docs/policy-checks.md).

Before a push, `check.py` compares the config and the base weights. After one, `own_commits.py` checks that samples come
from this client's weights.
"""

"""The parts of compare.py, the benchmark of Moiety beside vLLM."""

"""What the end-to-end tests share: random models and adapters, the oracle, and runners of the engine."""

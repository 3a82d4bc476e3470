"""What pushes, policy checks and plug-ins must know of a trainer: its process group, its DTensors and its PEFT model.

Nothing here talks to an engine.
"""

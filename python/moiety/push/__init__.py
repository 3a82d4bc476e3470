"""Pushes adapters and base weights from a trainer into an engine. PyTorch is optional.

A push has three stages, which `transaction.py` runs:

- a `Source` (sources.py) gives named tensors, from memory, an iterator or a folder;
- the `Planner` (plan.py) cuts them into batches, and decides which trainer rank sends which shard;
- a `Transport` (transports.py, cuda_ipc.py) carries the bytes to one host of the engine.

A pool's push has several `Recipients` (recipients.py), which all get the same batches.
"""

from moiety.push.checksum import checksum
from moiety.push.client import AdapterInfo, WeightsClient
from moiety.push.transaction import PushReport

__all__ = ["AdapterInfo", "PushReport", "WeightsClient", "checksum"]

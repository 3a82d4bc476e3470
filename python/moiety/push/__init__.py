"""Pushes adapters and base weights from a trainer into an engine. PyTorch is optional.

pusher.py turns a call into a `Push`, and transaction.py runs it in three stages:

- a `Source` (sources.py) gives named tensors from memory, an iterator or a folder, and tensors.py describes each;
- the `Planner` (plan.py) cuts them into batches, and decides which trainer rank sends which shard;
- an `Uploader` (upload.py) picks a `Transport` (transports.py, cuda_ipc.py) for each host, which sends chunks.

engine.py has the calls that open and commit the push. A pool's push has several `Recipients` (recipients.py).
"""

from moiety.push.checksum import checksum
from moiety.push.client import AdapterInfo, WeightsClient
from moiety.push.transaction import PushReport

__all__ = ["AdapterInfo", "PushReport", "WeightsClient", "checksum"]

"""Several engines behind the methods of one client.

- roster.py knows which engines answer, and ledger.py which have the newest weights;
- weights.py pushes to all of them, and tells the ledger which committed;
- routing.py chooses an engine for each prompt;
- dispatch.py splits a request among them, and moves the work of one that fails.
"""

from moiety.pool.pool import EngineInfo, Pool

__all__ = ["EngineInfo", "Pool"]

"""One of two trainer ranks with a short timeout, for test_push_group.py: RANK RENDEZVOUS_FILE ADDRESS ADAPTER."""

import datetime
import sys
import time

import torch.distributed as distributed

import moiety
from moiety.push.engine import RemotePush

TIMEOUT = 4

rank, rendezvous, address, adapter = sys.argv[1:]
distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
with moiety.Client(address) as client:
    client.push_adapter("policy", adapter, version=1, group=distributed.group.WORLD)  # Does the slow imports.
    commit = RemotePush.commit
    RemotePush.commit = lambda push: time.sleep(TIMEOUT + 2) or commit(push)  # As if it waited for running requests.
    hasty = distributed.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    client.push_adapter("policy", adapter, version=2, group=hasty)
distributed.destroy_process_group()

"""Pushing adapters and base weights from a trainer. PyTorch is optional."""

from moiety.push.checksum import checksum
from moiety.push.client import AdapterInfo, WeightsClient
from moiety.push.transaction import PushReport

__all__ = ["AdapterInfo", "PushReport", "WeightsClient", "checksum"]

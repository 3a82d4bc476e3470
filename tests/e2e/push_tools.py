"""What the push tests share: checkpoints as tensors, the bare protocol, and a view of the ranks' memory."""

import time
from pathlib import Path

import psutil
import safetensors.torch
import torch
import xxhash

from moiety.push import checksum
from moiety.v1 import weights_pb2, weights_pb2_grpc
from rig.engine import ask, random_requests

PROBES = random_requests(6, lengths=(20, 60), max_tokens=6)
ALWAYS_F32 = ("correction_bias", "k_norm.bias", "sinks")
DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def stored_checksums(tensors, device):
    def stored(name, tensor):
        if name.endswith("_scale_inv"):
            return "F32" if tensors[name.removesuffix("_scale_inv")].dtype == torch.float8_e4m3fn else "F8_E8M0"
        if name.endswith((".weight_packed", ".weight_scale")):  # INT4.
            return "BF16" if tensor.is_floating_point() else "I32"
        if tensor.itemsize == 1:
            return "F8_E4M3" if tensor.is_floating_point() else "U8"
        return "F32" if device == "cpu" or name.endswith(ALWAYS_F32) else "BF16"

    return {
        name: checksum(tensor, stored(name, tensor))
        for name, tensor in tensors.items()
        if not name.endswith(".weight_shape")
    }


def answers(client, requests=PROBES):
    """Under --deterministic these are equal, bit for bit, whenever the weights are."""
    return [(sample.token_ids, sample.logprobs, sample.prompt_logprobs) for sample in ask(client, requests)]


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def rank_processes(client):
    root = psutil.Process(client.process.pid)
    ranks = [process for process in (root, *root.children(recursive=True)) if process.name() == "moiety"]
    assert ranks, "no process is called moiety, so nothing would be measured"
    return ranks


def staging_files(client):
    """The staging memory that any rank has open or mapped."""
    names = set()
    for process in rank_processes(client):
        words = Path(f"/proc/{process.pid}/maps").read_text().split()
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            try:
                words += str(descriptor.readlink()).split()
            except FileNotFoundError:
                continue
        names |= {word for word in words if word.startswith("/memfd:moiety-")}
    return names


def bytes_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


class BarePush:
    """A push of base weights to one host, written from weights.proto alone. It checks nothing for itself."""

    def __init__(self, client, tensors, *, partial=False, in_place=False, specs=None, **fields):
        self.tensors = list(tensors.values())
        self.call = client.connection.call
        self.weights = weights_pb2_grpc.WeightsStub(client.connection.channel)
        self.staging = weights_pb2_grpc.StagingStub(client.connection.channel)
        specs = specs or [dict(name=n, dtype=DTYPE_NAMES[t.dtype], shape=t.shape) for n, t in tensors.items()]
        request = weights_pb2.BeginPushRequest(base=dict(partial=partial, in_place=in_place), tensors=specs, **fields)
        self.id = self.call(self.weights.BeginPush, request).push_id

    def chunk(self, tensor, start=0, end=None, data=None):
        data = (bytes_of(self.tensors[tensor]) if data is None else data)[start:end]
        extent = weights_pb2.Extent(tensor=tensor, offset=start, size=len(data))
        return weights_pb2.Chunk(push_id=self.id, extents=[extent], checksum=xxhash.xxh3_64_intdigest(data), data=data)

    def send(self, *chunks):
        """By default, everything."""
        self.call(self.staging.Upload, iter(chunks or [self.chunk(i) for i in range(len(self.tensors))]))
        return self

    def commit(self):
        return self.call(self.weights.CommitPush, weights_pb2.CommitPushRequest(push_id=self.id)).version

    def abort(self):
        self.call(self.weights.AbortPush, weights_pb2.AbortPushRequest(push_id=self.id))

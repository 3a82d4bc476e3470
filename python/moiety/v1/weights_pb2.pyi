from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
DEVICE_MEMORY_UNREACHABLE: ErrorReason
ERROR_REASON_UNSPECIFIED: ErrorReason
PUSH_ABORTED: ErrorReason
PUSH_EXPIRED: ErrorReason
PUSH_NOT_OPEN: ErrorReason
PUSH_SUPERSEDED: ErrorReason
RUNNING_POLICY_ABORT: RunningPolicy
RUNNING_POLICY_FINISH: RunningPolicy
RUNNING_POLICY_KEEP: RunningPolicy
RUNNING_POLICY_RECOMPUTE: RunningPolicy
RUNNING_POLICY_UNSPECIFIED: RunningPolicy
SENDER_GONE: ErrorReason
TENSOR_LIST_UNKNOWN: ErrorReason

class AbortPushRequest(_message.Message):
    __slots__ = ["push_id"]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    push_id: str
    def __init__(self, push_id: _Optional[str] = ...) -> None: ...

class AbortPushResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class AdapterTarget(_message.Message):
    __slots__ = ["config_json", "name"]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    config_json: str
    name: str
    def __init__(self, name: _Optional[str] = ..., config_json: _Optional[str] = ...) -> None: ...

class BaseTarget(_message.Message):
    __slots__ = ["in_place", "partial"]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    in_place: bool
    partial: bool
    def __init__(self, partial: bool = ..., in_place: bool = ...) -> None: ...

class BeginPushRequest(_message.Message):
    __slots__ = ["adapter", "base", "dry_run", "held", "idle_timeout_seconds", "if_base_id", "if_version", "more_tensors", "running", "same_tensors_as", "tensors", "unshared", "version"]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    IDLE_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IF_BASE_ID_FIELD_NUMBER: _ClassVar[int]
    IF_VERSION_FIELD_NUMBER: _ClassVar[int]
    MORE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    SAME_TENSORS_AS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    UNSHARED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    adapter: AdapterTarget
    base: BaseTarget
    dry_run: bool
    held: bool
    idle_timeout_seconds: float
    if_base_id: int
    if_version: int
    more_tensors: bool
    running: RunningPolicy
    same_tensors_as: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    unshared: bool
    version: int
    def __init__(self, adapter: _Optional[_Union[AdapterTarget, _Mapping]] = ..., base: _Optional[_Union[BaseTarget, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., more_tensors: bool = ..., version: _Optional[int] = ..., if_version: _Optional[int] = ..., running: _Optional[_Union[RunningPolicy, str]] = ..., idle_timeout_seconds: _Optional[float] = ..., dry_run: bool = ..., unshared: bool = ..., same_tensors_as: _Optional[str] = ..., held: bool = ..., if_base_id: _Optional[int] = ...) -> None: ...

class BeginPushResponse(_message.Message):
    __slots__ = ["declaration", "hosts", "push_id"]
    DECLARATION_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    declaration: Declaration
    hosts: _containers.RepeatedCompositeFieldContainer[StagingHost]
    push_id: str
    def __init__(self, push_id: _Optional[str] = ..., hosts: _Optional[_Iterable[_Union[StagingHost, _Mapping]]] = ..., declaration: _Optional[_Union[Declaration, _Mapping]] = ...) -> None: ...

class ChecksumsRequest(_message.Message):
    __slots__ = ["names"]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ChecksumsResponse(_message.Message):
    __slots__ = ["tensors", "version"]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorChecksum]
    version: int
    def __init__(self, version: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[TensorChecksum, _Mapping]]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ["checksum", "data", "data_follows", "device", "extents", "push_id", "transfer_offset", "written"]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DATA_FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_OFFSET_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    data: bytes
    data_follows: bool
    device: DeviceMemory
    extents: _containers.RepeatedCompositeFieldContainer[Extent]
    push_id: str
    transfer_offset: int
    written: bool
    def __init__(self, push_id: _Optional[str] = ..., extents: _Optional[_Iterable[_Union[Extent, _Mapping]]] = ..., checksum: _Optional[int] = ..., written: bool = ..., data: _Optional[bytes] = ..., device: _Optional[_Union[DeviceMemory, _Mapping]] = ..., transfer_offset: _Optional[int] = ..., data_follows: bool = ...) -> None: ...

class CommitPushRequest(_message.Message):
    __slots__ = ["push_id"]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    push_id: str
    def __init__(self, push_id: _Optional[str] = ...) -> None: ...

class CommitPushResponse(_message.Message):
    __slots__ = ["base_id", "changed_codes", "commit_id", "device_bytes", "quantised_elements", "staging_seconds", "switch_seconds", "version"]
    BASE_ID_FIELD_NUMBER: _ClassVar[int]
    CHANGED_CODES_FIELD_NUMBER: _ClassVar[int]
    COMMIT_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUANTISED_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    STAGING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SWITCH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    base_id: int
    changed_codes: int
    commit_id: int
    device_bytes: int
    quantised_elements: int
    staging_seconds: float
    switch_seconds: float
    version: int
    def __init__(self, version: _Optional[int] = ..., staging_seconds: _Optional[float] = ..., switch_seconds: _Optional[float] = ..., commit_id: _Optional[int] = ..., base_id: _Optional[int] = ..., quantised_elements: _Optional[int] = ..., changed_codes: _Optional[int] = ..., device_bytes: _Optional[int] = ...) -> None: ...

class CopyAdapterRequest(_message.Message):
    __slots__ = ["destination", "source"]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    destination: str
    source: str
    def __init__(self, source: _Optional[str] = ..., destination: _Optional[str] = ...) -> None: ...

class CopyAdapterResponse(_message.Message):
    __slots__ = ["version"]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class Declaration(_message.Message):
    __slots__ = ["first_tensor", "hosts", "stored_dtypes"]
    FIRST_TENSOR_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    STORED_DTYPES_FIELD_NUMBER: _ClassVar[int]
    first_tensor: int
    hosts: _containers.RepeatedCompositeFieldContainer[HostDeclaration]
    stored_dtypes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, first_tensor: _Optional[int] = ..., hosts: _Optional[_Iterable[_Union[HostDeclaration, _Mapping]]] = ..., stored_dtypes: _Optional[_Iterable[str]] = ...) -> None: ...

class DeclareTensorsRequest(_message.Message):
    __slots__ = ["flush", "on_device", "push_id", "tensors"]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    ON_DEVICE_FIELD_NUMBER: _ClassVar[int]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    flush: bool
    on_device: bool
    push_id: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    def __init__(self, push_id: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., flush: bool = ..., on_device: bool = ...) -> None: ...

class DeviceMemory(_message.Message):
    __slots__ = ["cuda_ipc_handle", "offset"]
    CUDA_IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    cuda_ipc_handle: bytes
    offset: int
    def __init__(self, cuda_ipc_handle: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class Extent(_message.Message):
    __slots__ = ["offset", "repeats", "size", "stride", "tensor", "whole_tensors"]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    WHOLE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    offset: int
    repeats: int
    size: int
    stride: int
    tensor: int
    whole_tensors: int
    def __init__(self, tensor: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., repeats: _Optional[int] = ..., stride: _Optional[int] = ..., whole_tensors: _Optional[int] = ...) -> None: ...

class FlushPushRequest(_message.Message):
    __slots__ = ["push_id"]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    push_id: str
    def __init__(self, push_id: _Optional[str] = ...) -> None: ...

class FlushPushResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ["holder", "push_id"]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    holder: int
    push_id: str
    def __init__(self, push_id: _Optional[str] = ..., holder: _Optional[int] = ...) -> None: ...

class HoldPushResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class HostDeclaration(_message.Message):
    __slots__ = ["memory", "offsets", "transfer_memory"]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MEMORY_FIELD_NUMBER: _ClassVar[int]
    memory: SharedMemory
    offsets: _containers.RepeatedScalarFieldContainer[int]
    transfer_memory: SharedMemory
    def __init__(self, offsets: _Optional[_Iterable[int]] = ..., memory: _Optional[_Union[SharedMemory, _Mapping]] = ..., transfer_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class ListAdaptersRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListAdaptersResponse(_message.Message):
    __slots__ = ["adapters"]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    adapters: _containers.RepeatedCompositeFieldContainer[LoadedAdapter]
    def __init__(self, adapters: _Optional[_Iterable[_Union[LoadedAdapter, _Mapping]]] = ...) -> None: ...

class LoadedAdapter(_message.Message):
    __slots__ = ["name", "pinned", "resident", "version"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    pinned: bool
    resident: bool
    version: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., pinned: bool = ..., resident: bool = ...) -> None: ...

class PinAdapterRequest(_message.Message):
    __slots__ = ["name", "pinned"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    name: str
    pinned: bool
    def __init__(self, name: _Optional[str] = ..., pinned: bool = ...) -> None: ...

class PinAdapterResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ["fd", "name", "pid"]
    FD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    fd: int
    name: str
    pid: int
    def __init__(self, pid: _Optional[int] = ..., fd: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class StagingHost(_message.Message):
    __slots__ = ["address"]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    address: str
    def __init__(self, address: _Optional[str] = ...) -> None: ...

class TensorChecksum(_message.Message):
    __slots__ = ["checksum", "dtype", "name", "shape"]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    checksum: int
    dtype: str
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ...) -> None: ...

class TensorDelta(_message.Message):
    __slots__ = ["changed", "checksum"]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    changed: int
    checksum: int
    def __init__(self, changed: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ["delta", "dtype", "more_names", "name", "shape"]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MORE_NAMES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    delta: TensorDelta
    dtype: str
    more_names: _containers.RepeatedScalarFieldContainer[str]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., delta: _Optional[_Union[TensorDelta, _Mapping]] = ..., more_names: _Optional[_Iterable[str]] = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ["name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadAdapterResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ErrorReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class RunningPolicy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CheckConfigRequest(_message.Message):
    __slots__ = ["config_json"]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    config_json: str
    def __init__(self, config_json: _Optional[str] = ...) -> None: ...

class CheckConfigResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class SampleBaseRequest(_message.Message):
    __slots__ = ["tensors"]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TrainerTensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[TrainerTensor, _Mapping]]] = ...) -> None: ...

class SampleBaseResponse(_message.Message):
    __slots__ = ["absent", "base_commit_id", "counts", "highest", "lowest", "runs"]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    BASE_COMMIT_ID_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    LOWEST_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    absent: _containers.RepeatedScalarFieldContainer[str]
    base_commit_id: int
    counts: _containers.RepeatedScalarFieldContainer[int]
    highest: bytes
    lowest: bytes
    runs: bytes
    def __init__(self, base_commit_id: _Optional[int] = ..., counts: _Optional[_Iterable[int]] = ..., runs: _Optional[bytes] = ..., lowest: _Optional[bytes] = ..., highest: _Optional[bytes] = ..., absent: _Optional[_Iterable[str]] = ...) -> None: ...

class TrainerTensor(_message.Message):
    __slots__ = ["integer", "name", "shape"]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    integer: bool
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., integer: bool = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExpertLoadsRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ExpertLoadsResponse(_message.Message):
    __slots__ = ["csv", "imbalance", "layers", "steps"]
    CSV_FIELD_NUMBER: _ClassVar[int]
    IMBALANCE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    csv: str
    imbalance: float
    layers: _containers.RepeatedCompositeFieldContainer[LayerLoads]
    steps: int
    def __init__(self, layers: _Optional[_Iterable[_Union[LayerLoads, _Mapping]]] = ..., steps: _Optional[int] = ..., imbalance: _Optional[float] = ..., csv: _Optional[str] = ...) -> None: ...

class ExpertMapRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ExpertMapResponse(_message.Message):
    __slots__ = ["experts_moved", "json", "layers", "ranks"]
    EXPERTS_MOVED_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    experts_moved: int
    json: str
    layers: _containers.RepeatedCompositeFieldContainer[LayerSlots]
    ranks: int
    def __init__(self, layers: _Optional[_Iterable[_Union[LayerSlots, _Mapping]]] = ..., ranks: _Optional[int] = ..., experts_moved: _Optional[int] = ..., json: _Optional[str] = ...) -> None: ...

class LayerLoads(_message.Message):
    __slots__ = ["tokens"]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class LayerSlots(_message.Message):
    __slots__ = ["experts"]
    EXPERTS_FIELD_NUMBER: _ClassVar[int]
    experts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, experts: _Optional[_Iterable[int]] = ...) -> None: ...

class RebalanceRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class RebalanceResponse(_message.Message):
    __slots__ = ["experts_moved", "imbalance_after", "imbalance_before"]
    EXPERTS_MOVED_FIELD_NUMBER: _ClassVar[int]
    IMBALANCE_AFTER_FIELD_NUMBER: _ClassVar[int]
    IMBALANCE_BEFORE_FIELD_NUMBER: _ClassVar[int]
    experts_moved: int
    imbalance_after: float
    imbalance_before: float
    def __init__(self, experts_moved: _Optional[int] = ..., imbalance_before: _Optional[float] = ..., imbalance_after: _Optional[float] = ...) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AbortRequest(_message.Message):
    __slots__ = ["all", "ids", "samples"]
    ALL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    all: bool
    ids: _containers.RepeatedScalarFieldContainer[str]
    samples: _containers.RepeatedCompositeFieldContainer[SampleKey]
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., all: bool = ..., samples: _Optional[_Iterable[_Union[SampleKey, _Mapping]]] = ...) -> None: ...

class AbortResponse(_message.Message):
    __slots__ = ["aborted"]
    ABORTED_FIELD_NUMBER: _ClassVar[int]
    aborted: int
    def __init__(self, aborted: _Optional[int] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ["adapter", "cache_salt", "frequency_penalty", "ignore_eos", "logit_bias", "logprobs", "logprobs_mode", "max_tokens", "min_p", "min_tokens", "n", "presence_penalty", "priority", "prompt_logprobs", "prompts", "repetition_penalty", "return_routed_experts", "seed", "stop_token_ids", "stream", "temperature", "top_k", "top_p"]
    class LogitBiasEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    RETURN_ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    adapter: str
    cache_salt: str
    frequency_penalty: float
    ignore_eos: bool
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    logprobs_mode: str
    max_tokens: int
    min_p: float
    min_tokens: int
    n: int
    presence_penalty: float
    priority: int
    prompt_logprobs: int
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    repetition_penalty: float
    return_routed_experts: bool
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    stream: bool
    temperature: float
    top_k: int
    top_p: float
    def __init__(self, prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., stream: bool = ..., adapter: _Optional[str] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., seed: _Optional[int] = ..., n: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: bool = ..., prompt_logprobs: _Optional[int] = ..., logprobs_mode: _Optional[str] = ..., return_routed_experts: bool = ..., logprobs: _Optional[int] = ..., min_tokens: _Optional[int] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., cache_salt: _Optional[str] = ..., priority: _Optional[int] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ["moe_layers", "outputs", "top_k"]
    MOE_LAYERS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    moe_layers: int
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    top_k: int
    def __init__(self, outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., moe_layers: _Optional[int] = ..., top_k: _Optional[int] = ...) -> None: ...

class OpenPush(_message.Message):
    __slots__ = ["adapter", "age_seconds", "in_place", "push_id", "sender"]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    PUSH_ID_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    adapter: str
    age_seconds: float
    in_place: bool
    push_id: str
    sender: str
    def __init__(self, push_id: _Optional[str] = ..., adapter: _Optional[str] = ..., in_place: bool = ..., sender: _Optional[str] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ["cached_tokens", "error", "finish_reason", "index", "logprobs", "prompt", "prompt_logprobs", "prompt_top_logprobs", "prompt_top_token_ids", "routed_experts", "token_ids", "top_logprobs", "top_token_ids", "versions"]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    error: RequestError
    finish_reason: str
    index: int
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt: int
    prompt_logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt_top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt_top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    routed_experts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    versions: _containers.RepeatedCompositeFieldContainer[VersionSpan]
    def __init__(self, prompt: _Optional[int] = ..., index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., versions: _Optional[_Iterable[_Union[VersionSpan, _Mapping]]] = ..., finish_reason: _Optional[str] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., prompt_logprobs: _Optional[_Iterable[float]] = ..., prompt_top_token_ids: _Optional[_Iterable[int]] = ..., prompt_top_logprobs: _Optional[_Iterable[float]] = ..., cached_tokens: _Optional[int] = ..., routed_experts: _Optional[_Iterable[int]] = ..., error: _Optional[_Union[RequestError, _Mapping]] = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class PauseResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Prompt(_message.Message):
    __slots__ = ["abort_key", "adapter", "id", "max_tokens", "resumed_tokens", "seed", "token_ids"]
    ABORT_KEY_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RESUMED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    abort_key: int
    adapter: str
    id: str
    max_tokens: int
    resumed_tokens: int
    seed: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., id: _Optional[str] = ..., seed: _Optional[int] = ..., max_tokens: _Optional[int] = ..., adapter: _Optional[str] = ..., resumed_tokens: _Optional[int] = ..., abort_key: _Optional[int] = ...) -> None: ...

class RequestError(_message.Message):
    __slots__ = ["code", "message"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ResumeResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class SampleKey(_message.Message):
    __slots__ = ["abort_key", "index"]
    ABORT_KEY_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    abort_key: int
    index: int
    def __init__(self, abort_key: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class SleepRequest(_message.Message):
    __slots__ = ["level"]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    level: int
    def __init__(self, level: _Optional[int] = ...) -> None: ...

class SleepResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ["accepted_draft_tokens", "api_fields", "asleep", "base_commit_id", "base_version", "cached_tokens", "data_parallel_size", "device", "device_seconds", "draft_tokens", "dummy_weights", "engine_version", "eos_token_ids", "finished_samples", "generated_tokens", "instance_id", "max_cpu_loras", "max_lora_rank", "max_loras", "max_model_len", "max_num_batched_tokens", "max_num_seqs", "max_queued_requests", "model", "moe_layers", "open_pushes", "paused", "preemptions", "prompt_tokens", "ranks", "refusal", "running", "started_with", "step_commands", "steps", "top_k", "total_pages", "used_pages", "vocab_size", "waiting", "weight_format"]
    class StartedWithEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    API_FIELDS_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    BASE_COMMIT_ID_FIELD_NUMBER: _ClassVar[int]
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DATA_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DUMMY_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_VERSION_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_CPU_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORA_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MOE_LAYERS_FIELD_NUMBER: _ClassVar[int]
    OPEN_PUSHES_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    STARTED_WITH_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STEP_COMMANDS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOTAL_PAGES_FIELD_NUMBER: _ClassVar[int]
    USED_PAGES_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FORMAT_FIELD_NUMBER: _ClassVar[int]
    accepted_draft_tokens: int
    api_fields: int
    asleep: _containers.RepeatedScalarFieldContainer[str]
    base_commit_id: int
    base_version: int
    cached_tokens: int
    data_parallel_size: int
    device: str
    device_seconds: float
    draft_tokens: int
    dummy_weights: bool
    engine_version: str
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    finished_samples: int
    generated_tokens: int
    instance_id: str
    max_cpu_loras: int
    max_lora_rank: int
    max_loras: int
    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_queued_requests: int
    model: str
    moe_layers: int
    open_pushes: _containers.RepeatedCompositeFieldContainer[OpenPush]
    paused: bool
    preemptions: int
    prompt_tokens: int
    ranks: int
    refusal: str
    running: int
    started_with: _containers.ScalarMap[str, str]
    step_commands: int
    steps: int
    top_k: int
    total_pages: int
    used_pages: int
    vocab_size: int
    waiting: int
    weight_format: str
    def __init__(self, instance_id: _Optional[str] = ..., engine_version: _Optional[str] = ..., api_fields: _Optional[int] = ..., model: _Optional[str] = ..., device: _Optional[str] = ..., ranks: _Optional[int] = ..., data_parallel_size: _Optional[int] = ..., max_model_len: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., max_queued_requests: _Optional[int] = ..., vocab_size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., moe_layers: _Optional[int] = ..., top_k: _Optional[int] = ..., base_version: _Optional[int] = ..., paused: bool = ..., asleep: _Optional[_Iterable[str]] = ..., refusal: _Optional[str] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., total_pages: _Optional[int] = ..., used_pages: _Optional[int] = ..., steps: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., finished_samples: _Optional[int] = ..., device_seconds: _Optional[float] = ..., draft_tokens: _Optional[int] = ..., accepted_draft_tokens: _Optional[int] = ..., dummy_weights: bool = ..., base_commit_id: _Optional[int] = ..., open_pushes: _Optional[_Iterable[_Union[OpenPush, _Mapping]]] = ..., weight_format: _Optional[str] = ..., step_commands: _Optional[int] = ..., max_loras: _Optional[int] = ..., max_lora_rank: _Optional[int] = ..., max_cpu_loras: _Optional[int] = ..., started_with: _Optional[_Mapping[str, str]] = ...) -> None: ...

class VersionSpan(_message.Message):
    __slots__ = ["adapter", "adapter_commit_id", "base", "base_commit_id", "end", "start"]
    ADAPTER_COMMIT_ID_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    BASE_COMMIT_ID_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    adapter: int
    adapter_commit_id: int
    base: int
    base_commit_id: int
    end: int
    start: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., base: _Optional[int] = ..., adapter: _Optional[int] = ..., base_commit_id: _Optional[int] = ..., adapter_commit_id: _Optional[int] = ...) -> None: ...

class WakeUpRequest(_message.Message):
    __slots__ = ["tags"]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tags: _Optional[_Iterable[str]] = ...) -> None: ...

class WakeUpResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

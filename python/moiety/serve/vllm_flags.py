"""What becomes of the flags of `vllm serve` that Moiety lacks. docs/from-vllm.md describes these tables."""

from collections.abc import Callable
from typing import Any

from moiety.errors import Error
from moiety.serve.words import Flags, json_object, single


def _flags(names: str) -> list[str]:
    return [f"--{name}" for name in names.split()]


# They tune vLLM's own workings or its log, or turn on what is always on here. Any value, and --no-FLAG, is accepted.
NO_EFFECT = frozenset(
    _flags(
        """
        all2all-backend api-server-count async-scheduling attention-backend attention-config block-size
        chat-template-content-format compilation-config cuda-graph-sizes cudagraph-capture-sizes data-parallel-backend
        disable-cascade-attn disable-fastapi-docs disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
        disable-log-requests disable-log-stats disable-uvicorn-access-log distributed-executor-backend
        enable-auto-tool-choice enable-chunked-prefill enable-dbo enable-flashinfer-autotune enable-log-requests
        enable-lora enable-prompt-tokens-details enable-scale-out enable-server-load-tracking enable-sleep-mode
        guided-decoding-backend kernel-config language-model-only limit-mm-per-prompt long-prefill-token-threshold
        max-cudagraph-capture-size max-log-len max-logprobs max-parallel-loading-workers max-seq-len-to-capture
        mm-encoder-tp-mode mm-processor-cache-gb model-impl model-loader-extra-config moe-backend num-scheduler-steps
        optimization-level performance-mode prefix-caching-hash-algo reasoning-parser safetensors-load-strategy
        scheduling-policy seed skip-mm-profiling skip-tokenizer-init stream-interval structured-outputs-config
        swap-space tool-call-parser trust-remote-code use-tqdm-on-load uvicorn-log-level
        """
    )
)

_NO_SPLIT = "use --tensor-parallel-size, --data-parallel-size and --enable-expert-parallel"
_PER_REQUEST = "send sampling fields with each request; generation_config.json sets only the end tokens"

# Flag: the values at which it changes nothing, and what to do in place of any other.
ONLY: dict[str, tuple[tuple[str, ...], str]] = {
    "--config-format": (("auto", "hf"), "Moiety reads config.json"),
    "--cpu-offload-gb": (("0",), "weights stay on the GPUs; use more of them, or a quantised checkpoint"),
    "--decode-context-parallel-size": (("1",), _NO_SPLIT),
    "--generation-config": (("vllm",), _PER_REQUEST),
    "--logprobs-mode": (("processed_logprobs",), "send logprobs_mode with each request"),
    "--lora-dtype": (("auto", "bfloat16"), "adapters have the model's --dtype"),
    "--pipeline-parallel-size": (("1",), f"there is no pipeline parallelism; {_NO_SPLIT}"),
    "--prefill-context-parallel-size": (("1",), _NO_SPLIT),
    "--runner": (("auto", "generate"), "Moiety only generates and scores tokens"),
    "--task": (("auto", "generate"), "Moiety only generates and scores tokens"),
    "--tokenizer-mode": (("auto", "hf"), "the tokenizer is transformers' AutoTokenizer; --tokenizer names another"),
}

# Flag: what to do in its place.
REFUSED = {
    flag: way
    for names, way in {
        "nnodes node-rank master-addr master-port headless data-parallel-address data-parallel-rpc-port "
        "data-parallel-size-local data-parallel-rank data-parallel-start-rank data-parallel-hybrid-lb "
        "data-parallel-external-lb": "this command uses one host; on several, run `moiety serve` under mpirun or srun, "
        "with `python -m moiety gateway` in front (docs/clusters.md)",
        "weight-transfer-config worker-extension-cls worker-cls": "no flag is needed for pushes from the Python "
        "client (docs/weight-sync.md), and --load-root DIR allows loading from folders; NCCL transfers are not served",
        "override-generation-config": _PER_REQUEST,
        "return-tokens-as-token-ids": "send return_tokens_as_token_ids with each request",
        "default-chat-template-kwargs": "send chat_template_kwargs with each request",
        "chat-template": "save the template as chat_template.jinja beside a copy of the tokenizer's files, and name "
        "that folder in --tokenizer",
        "tool-parser-plugin reasoning-parser-plugin": "describe the format as a response_template in "
        "tokenizer_config.json (docs/tool-calls.md)",
        "rope-scaling rope-theta hf-config-path": "change config.json with --hf-overrides JSON",
        "tokenizer-revision code-revision": "--revision picks the tokenizer too; --tokenizer DIR names another",
        "hf-token": "set $HF_TOKEN",
        "kv-cache-memory-bytes": "use --gpu-memory-utilization, or --num-gpu-blocks-override for pages of 16 tokens",
        "kv-transfer-config kv-events-config kv-offloading-size": "the KV cache stays on one engine's GPUs",
        "logits-processors": "ranks run no Python; use the request's logit_bias, penalties and min_tokens",
        "speculative-model": "no second model drafts; --speculative-config takes the methods suffix and mtp "
        "(docs/drafting.md)",
        "ssl-ca-certs ssl-cert-reqs": "for callers' certificates, run `moiety serve` with mutual TLS, and `python -m "
        "moiety gateway` in front (docs/gateway.md)",
        "uds root-path middleware allowed-origins allowed-methods allowed-headers allow-credentials": "put a reverse "
        "proxy in front of --host and --port, and use --api-key",
        "no-admin-endpoints": "they are off without --load-root, --admin-hosts and $VLLM_SERVER_DEV_MODE",
        "ready-file": "wait for GET /health, and fix the engine's own port with --grpc-port",
    }.items()
    for flag in _flags(names)
}


def _dtype(flags: Flags, flag: str) -> Flags:
    value = single(flags, flag)
    if value in ("half", "float16"):
        raise Error(f"{flag} {value}: Moiety computes in bfloat16, so leave this out")
    return {flag: ["float32" if value == "float" else value]}


def _load_format(flags: Flags, flag: str) -> Flags:
    value = single(flags, flag)
    if value not in ("auto", "dummy", "hf", "safetensors", "fastsafetensors", "runai_streamer"):
        raise Error(f"{flag} {value}: Moiety reads Hugging Face folders of safetensors, so save the model as one")
    return {flag: [value]} if value == "dummy" else {}


def _quantization(flags: Flags, flag: str) -> Flags:
    value = single(flags, flag)
    if value not in ("fp8", "None"):
        raise Error(f"{flag} {value}: floats are only quantised to fp8, and an MXFP4 checkpoint needs no flag")
    return {flag: [value]} if value == "fp8" else {}


def _kv_cache_dtype(flags: Flags, flag: str) -> Flags:
    value = single(flags, flag)
    if value not in ("auto", "bfloat16", "fp8", "fp8_e4m3"):
        raise Error(f"{flag} {value}: the KV cache holds bfloat16, or fp8 in the E4M3 format")
    return {flag: ["fp8"]} if value.startswith("fp8") else {}


def _max_model_len(flags: Flags, flag: str) -> Flags:
    return {} if single(flags, flag) in ("-1", "auto") else {flag: flags[flag]}


def _lora_modules(flags: Flags, flag: str) -> Flags:
    def pair(value: str) -> str:
        if not value.startswith("{"):
            return value
        module = json_object(flag, value)
        if not module.keys() >= {"name", "path"}:
            raise Error(f'{flag} takes NAME=DIR, or JSON with "name" and "path"')
        return f"{module['name']}={module['path']}"

    return {flag: [pair(value) for value in flags[flag]]}


def _eplb_config(flags: Flags, flag: str) -> Flags:
    config: dict[str, Any] = json_object(flag, single(flags, flag))
    names = {
        "window_size": "--eplb-window-size",
        "step_interval": "--eplb-step-interval",
        "num_redundant_experts": "--num-redundant-experts",
    }
    if others := config.keys() - {*names, "use_async", "log_balancedness"}:
        raise Error(f"{flag}: Moiety has {', '.join(names)}, but no {min(others)} (docs/balancing.md)")
    return {names[key]: [str(value)] for key, value in config.items() if key in names}


# Flag: a function that gives the engine's flags for it.
TRANSLATED: dict[str, Callable[[Flags, str], Flags]] = {
    "--dtype": _dtype,
    "--eplb-config": _eplb_config,
    "--kv-cache-dtype": _kv_cache_dtype,
    "--load-format": _load_format,
    "--lora-modules": _lora_modules,
    "--max-model-len": _max_model_len,
    "--no-enable-lora": lambda flags, flag: {"--max-loras": ["0"]},
    "--quantization": _quantization,
}

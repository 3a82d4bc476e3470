#include "runtime/batch/provenance.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/text.h"
#include "runtime/batch/content_hash.h"

namespace moiety {
namespace {

struct Difference {
  const char* key;
  const char* cause;
};

// The keys of `computed_by`, other than the adapter's. A flag that is off has no entry.
constexpr std::array<Difference, 10> kDifferences = {{
    {"weights", "other base weights than those of --model and --load-format"},
    {"config", "another config.json than that of --model"},
    {"eos_token_ids", "other end tokens than those of --model"},
    {"hf_overrides", "other --hf-overrides"},
    {"dtype", "another --dtype"},
    {"deterministic", "another choice of --deterministic"},
    {"quantization", "another --quantization"},
    {"fp8_activations", "another choice of --fp8-activations"},
    {"kv_cache_dtype", "another --kv-cache-dtype"},
    {"max_model_len", "another --max-model-len, which ends the requests that have no max_tokens"},
}};

std::string Shown(const Json& value) { return value.is_null() ? "none" : value.dump(); }

}  // namespace

StatusOr<Provenance> Provenance::Gather(Worker& worker) {
  const EngineOptions& options = worker.options();
  World& world = worker.world();
  Provenance provenance(worker);
  Json& shared = provenance.shared_;
  shared["weights"] = "dummy";
  if (!options.dummy_weights) {
    ASSIGN_OR_RETURN(shared["weights"], HashCheckpoint(options.model, worker.limits().vocab_size, world));
  }
  shared["dtype"] = NameOf(worker.weight_dtype());
  if (options.deterministic) shared["deterministic"] = true;
  if (options.quantise_to_fp8) shared["quantization"] = "fp8";
  if (options.fp8_activations) shared["fp8_activations"] = true;
  if (options.fp8_kv_cache) shared["kv_cache_dtype"] = "fp8";
  RETURN_IF_ERROR(world.Agree(world.rank() == 0 ? provenance.DescribeConfigAndAdapters() : OkStatus()));
  return provenance;
}

Status Provenance::DescribeConfigAndAdapters() {
  const EngineOptions& options = worker_->options();
  ASSIGN_OR_RETURN(shared_["config"], HashModelConfig(options.model));
  std::vector<int32_t> eos_token_ids = worker_->limits().eos_token_ids;  // Some come from generation_config.json.
  std::ranges::sort(eos_token_ids);
  shared_["eos_token_ids"] = eos_token_ids;
  if (!options.hf_overrides.empty()) {
    ASSIGN_OR_RETURN(const Json overrides, ParseJson(options.hf_overrides));
    if (!overrides.empty()) shared_["hf_overrides"] = overrides;
  }
  for (const NamedAdapter& adapter : options.lora_modules) {
    ASSIGN_OR_RETURN(adapter_hashes_[adapter.name], HashAdapter(adapter.folder));
  }
  return OkStatus();
}

Json Provenance::Describe(const std::string& adapter, bool fills_context) const {
  Json computed_by = shared_;
  if (fills_context) computed_by["max_model_len"] = worker_->limits().max_model_len;
  if (const auto found = adapter_hashes_.find(adapter); found != adapter_hashes_.end()) {
    computed_by["adapter"] = adapter;
    computed_by["adapter_hash"] = found->second;
  }
  return computed_by;
}

std::map<std::string, std::string> Provenance::StartedWith() const {
  std::map<std::string, std::string> entries;
  for (const auto& [key, value] : shared_.items()) entries[key] = value.dump();
  Json in_order = Json::array();
  for (const NamedAdapter& adapter : worker_->options().lora_modules) {
    const std::string& hash = adapter_hashes_.at(adapter.name);
    entries["adapter " + absl::CHexEscape(adapter.name)] = hash;  // Protobuf takes only UTF-8.
    in_order.push_back(hash);
  }
  if (!in_order.empty()) entries["lora_modules"] = in_order.dump();
  return entries;
}

Status Provenance::CheckSame(const Json& computed_by) const {
  const Json name = computed_by.value("adapter", Json());
  const std::string adapter = name.is_string() ? name.get<std::string>() : "";
  const Json ours = Describe(adapter, computed_by.contains("max_model_len"));
  if (ours == computed_by) return OkStatus();
  for (const auto& [key, cause] : kDifferences) {
    const Json then = computed_by.value(key, Json());
    const Json now = ours.value(key, Json());
    if (then != now) return Invalid(cause, " (", Shown(then), " then, ", Shown(now), " now)");
  }
  if (!adapter.empty() && !adapter_hashes_.contains(adapter)) {
    return Invalid("an adapter called ", Quoted(adapter), ", which --lora-modules lacks");
  }
  if (ours.value("adapter_hash", Json()) != computed_by.value("adapter_hash", Json())) {
    return Invalid("another adapter than the one that --lora-modules calls ", Quoted(adapter));
  }
  return Invalid("settings that this release of Moiety does not know");
}

}  // namespace moiety

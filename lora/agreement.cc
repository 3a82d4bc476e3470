#include "lora/agreement.h"

#include <algorithm>

#include "core/text.h"
#include "lora/tensor_key.h"

namespace moiety {
namespace {

// What the model and the tensors have for one entry of a list in the config.
struct Entry {
  std::string example;  // A module that it names, which the trainer must have adapted.
  bool adapted = false;
};

class Survey {
 public:
  explicit Survey(const AdapterConfig& config)
      : config_(config),
        modules_(config.target_modules.names().size()),
        parameters_(config.target_parameters.names().size()) {}

  void AddDense(const std::vector<std::string>& spellings, bool adapted) {
    for (const std::string& module : spellings) {
      AddModule(module, adapted, true);
      AddParameter(module + ".weight", adapted);
    }
  }

  // Paths that name all parts of a weight as one module.
  void AddFused(const std::vector<std::string>& spellings, bool adapted) {
    for (const std::string& module : spellings) AddModule(module, adapted, true);
  }

  void AddExperts(const LoraTarget& target, const MatrixShard& part, bool adapted) {
    // Where experts are fused, old PEFT lets the names of their projections match nothing.
    for (const std::string& module : part.modules) AddModule(ExpertPath(module, 0), adapted, false);
    for (const std::string& parameter : target.base.fused_parameters) {
      AddParameter(parameter, adapted);
      if (adapted) AddModule(parameter, true, false);
    }
  }

  Status Conclude(std::vector<std::string>& warnings) const {
    RETURN_IF_ERROR(RequireTensors("target_modules", config_.target_modules, modules_));
    RETURN_IF_ERROR(RequireTensors("target_parameters", config_.target_parameters, parameters_));
    if (!first_absent_.empty()) {
      warnings.push_back(absl::StrCat("its config targets modules that have no tensors, such as ",
                                      Quoted(first_absent_), "; they are left as in the base model"));
    }
    return OkStatus();
  }

 private:
  void AddModule(const std::string& module, bool adapted, bool required) {
    const std::optional<int> entry = config_.target_modules.Find(module);
    if (entry && adapted) modules_[*entry].adapted = true;
    if (adapted || config_.all_linear || config_.TargetsModule(module) != Targeted::kYes) return;
    if (entry && required && modules_[*entry].example.empty()) modules_[*entry].example = module;
    if (first_absent_.empty()) first_absent_ = module;
  }

  void AddParameter(const std::string& parameter, bool adapted) {
    const std::optional<int> entry = config_.target_parameters.Find(parameter);
    if (!entry) return;
    parameters_[*entry].adapted |= adapted;
    if (parameters_[*entry].example.empty()) parameters_[*entry].example = parameter;
    if (!adapted && first_absent_.empty()) first_absent_ = parameter;
  }

  static Status RequireTensors(const char* field, const PathSet& list, const std::vector<Entry>& entries) {
    for (size_t i = 0; i < entries.size(); ++i) {
      if (entries[i].adapted || entries[i].example.empty()) continue;
      return Invalid("\"", field, "\" lists ", Quoted(list.names()[i]), ", but no tensor adapts ",
                     Quoted(entries[i].example), " or any other match; send the missing tensors, or remove the entry");
    }
    return OkStatus();
  }

  const AdapterConfig& config_;
  std::vector<Entry> modules_;
  std::vector<Entry> parameters_;
  std::string first_absent_;
};

// A config that names the adapted experts as the file does is read in that spelling alone: what it leaves out under
// that name may still match under another.
std::vector<std::string> SpellingsOf(const AdapterConfig& config, const MatrixShard& part, const Pair& adapted) {
  const StatusOr<TensorKey> key = ParseTensorKey(adapted.a.tensor->name);
  if (!key.ok()) return part.modules;
  std::string module(WithoutBaseLayer(key->module));
  if (config.TargetsModule(module) != Targeted::kYes) return part.modules;
  const size_t leaf = module.rfind('.');
  const size_t number = module.rfind('.', leaf - 1) + 1;
  return {module.replace(number, leaf - number, "{e}")};
}

Status RequireTargetedExperts(const AdapterConfig& config, const LoraTarget& target, const MatrixShard& part,
                              const PartFactors& factors) {
  const auto adapted = [](const Pair& pair) { return static_cast<bool>(pair); };
  if (std::ranges::all_of(factors.pairs, adapted)) return OkStatus();
  const bool all = TargetsAllExperts(config, target);
  const std::vector<std::string> spellings = SpellingsOf(config, part, *std::ranges::find_if(factors.pairs, adapted));
  for (int expert = 0; expert < std::ssize(factors.pairs); ++expert) {
    if (factors.pairs[expert]) continue;
    for (const std::string& module : spellings) {
      const std::string path = ExpertPath(module, expert);
      if (!all && config.TargetsModule(path) != Targeted::kYes) continue;
      return Invalid("no tensor adapts ", Quoted(path), ", though the config targets it and other experts of the ",
                     "layer have theirs; gather every expert from the trainer's ranks, or list only the adapted ones ",
                     "in \"target_modules\"");
    }
  }
  return OkStatus();
}

Status RequireSavedModules(const AdapterConfig& config, const ModelTargets& model, const Adapter& adapter) {
  for (const std::string& entry : config.modules_to_save) {
    bool known = false;
    for (int index = 0; index < model.size(); ++index) {
      const std::vector<std::string>& modules = model[index].base.parts[0].modules;
      const auto named = [&entry](const std::string& module) { return module.ends_with(entry); };
      if (!model[index].replaceable || std::ranges::none_of(modules, named)) continue;
      known = true;
      if (adapter.targets[index].replacement != nullptr) continue;
      return Invalid("\"modules_to_save\" lists ", Quoted(entry), ", but there is no tensor ",
                     Quoted(modules.front() + ".weight"), "; send it, or remove the entry");
    }
    if (!known) {
      return Invalid("\"modules_to_save\" lists ", Quoted(entry), ", but an adapter can replace only routers, the ",
                     "embedding and the head; remove the entry, and push that module as base weights");
    }
  }
  return OkStatus();
}

}  // namespace

bool TargetsAllExperts(const AdapterConfig& config, const LoraTarget& target) {
  return std::ranges::any_of(target.base.fused_parameters,
                             [&](const std::string& name) { return config.target_parameters.Contains(name); });
}

bool IsExpected(const AdapterConfig& config, const ModelTargets& model, const Site& site, const std::string& module) {
  const auto allowed = [&config](const std::string& path) {
    return config.TargetsModule(path) != Targeted::kNo || config.target_parameters.Contains(path + ".weight");
  };
  if (allowed(module) || (config.ensure_weight_tying && model.Twin(site.target))) return true;
  const LoraTarget& target = model[site.target];
  const auto part_allowed = [&](const MatrixShard& part) {
    return std::ranges::any_of(site.kind == Site::Kind::kShared ? part.shared_modules : part.modules, allowed);
  };
  return site.all_parts ? std::ranges::all_of(target.base.parts, part_allowed) : part_allowed(target.base.parts[site.part]);
}

Status CheckAgreement(const AdapterConfig& config, const ModelTargets& model, Adapter& adapter) {
  RETURN_IF_ERROR(RequireSavedModules(config, model, adapter));
  Survey survey(config);
  for (int index = 0; index < model.size(); ++index) {
    const LoraTarget& target = model[index];
    for (size_t i = 0; i < target.base.parts.size(); ++i) {
      const MatrixShard& part = target.base.parts[i];
      const PartFactors& factors = adapter.targets[index].parts[i];
      if (!target.base.routed()) {
        survey.AddDense(part.modules, !factors.pairs.empty());
        continue;
      }
      RETURN_IF_ERROR(RequireTargetedExperts(config, target, part, factors));
      survey.AddExperts(target, part, !factors.pairs.empty());
      survey.AddDense(part.shared_modules, static_cast<bool>(factors.shared));
    }
    const PartFactors& first = adapter.targets[index].parts[0];
    survey.AddFused(target.fused_modules,
                    !target.base.routed() ? !first.pairs.empty() : static_cast<bool>(first.shared));
  }
  return survey.Conclude(adapter.warnings);
}

}  // namespace moiety

#include "lora/agreement.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <optional>
#include <regex>
#include <vector>

#include "core/names.h"
#include "core/text.h"
#include "lora/tensor_key.h"

namespace moiety {
namespace {

// The adapter's own name for the module that a pair of factors adapts.
std::string ModuleOf(const Pair& pair) {
  const StatusOr<TensorKey> key = ParseTensorKey(pair.a.tensor->name);
  return key.ok() ? std::string(WithoutBaseLayer(key->module)) : "";
}

const Pair* FirstAdapted(const std::vector<Pair>& pairs) {
  const auto found = std::ranges::find_if(pairs, [](const Pair& pair) { return static_cast<bool>(pair); });
  return found == pairs.end() ? nullptr : &*found;
}

// A module's path, split around the number of its layer. Outside the layers, all of it is in `before`.
struct LayerPath {
  explicit LayerPath(const std::string& path) : before(path) {
    for (size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', dot + 1)) {
      const size_t end = path.find_first_not_of("0123456789", dot + 1);
      if (end == dot + 1 || end == std::string::npos || path[end] != '.') continue;
      before = path.substr(0, dot + 1);
      layer = path.substr(dot + 1, end - dot - 1);
      after = path.substr(end);
      return;
    }
  }

  std::string InLayer(const std::string& other) const { return before + other + after; }

  std::string before;
  std::string layer;
  std::string after;
};

Status RefuseMissing(const char* field, const std::string& name) {
  return Invalid("\"", field, "\" covers ", Quoted(name), ", but no tensor adapts it; send the missing tensors or, if ",
                 "it was never trained, narrow \"", field, "\" to what was");
}

// std::regex recurses, so these bound the stack that it needs.
constexpr size_t kLongestExpression = 1024;
constexpr size_t kLongestPath = 256;

// Compiles an expression that RE2 does not read. Like Python, std::regex has look-aheads and back-references.
StatusOr<std::regex> CompileBacktracking(const char* field, const std::string& expression) {
  const auto refuse = [&] {
    return Invalid("\"", field, "\" is ", Quoted(expression), ", an expression that the engine cannot evaluate, so it ",
                   "cannot tell whether tensors are missing; list the modules' names instead");
  };
  // These mean something else to std::regex than to Python, or nest repetitions, which can take exponential time.
  for (const char* syntax :
       {"\\A", "\\Z", "\\z", "[]", "[^]", "{", "*+", "++", "?+", "**", "*)*", "*)+", "+)*", "+)+"}) {
    if (absl::StrContains(expression, syntax)) return refuse();
  }
  if (expression.size() > kLongestExpression) return refuse();
  try {
    return std::regex(expression);
  } catch (const std::regex_error&) {
    return refuse();
  }
}

// The modules for which a config demands factors. Unlike AdapterConfig::TargetsModule, it has an answer for every
// config.
class Demands {
 public:
  static StatusOr<Demands> Of(const AdapterConfig& config) {
    Demands demands;
    demands.rest_ = config;
    demands.unstated_ = !config.all_linear && !config.target_modules.given() && !config.target_parameters.given();
    demands.rest_.all_linear = config.all_linear || demands.unstated_;
    if (!config.target_modules.readable()) {
      ASSIGN_OR_RETURN(demands.targeted_, CompileBacktracking("target_modules", config.target_modules.names()[0]));
      demands.rest_.target_modules = PathSet::Expression(".*");
    }
    if (!config.exclude_modules.readable()) {
      ASSIGN_OR_RETURN(demands.excluded_, CompileBacktracking("exclude_modules", config.exclude_modules.names()[0]));
      demands.rest_.exclude_modules = PathSet();
    }
    return demands;
  }

  // The config names no targets. Then it covers every module of the kinds that the adapter has factors for.
  bool unstated() const { return unstated_; }

  bool Excludes(const std::string& path) const {
    if (!excluded_) return rest_.exclude_modules.Contains(path);
    return path.size() <= kLongestPath && std::regex_match(path, *excluded_);
  }

  bool Covers(const std::string& path) const {
    if (rest_.TargetsModule(path) != Targeted::kYes || Excludes(path)) return false;
    return !targeted_ || path.size() > kLongestPath || std::regex_match(path, *targeted_);
  }

  Status Refuse(const std::string& path) const {
    if (unstated_) {
      return Invalid("no tensor adapts ", Quoted(path), ", though others of its kind have theirs; send the missing ",
                     "tensors or, if it was never trained, list what was in \"target_modules\"");
    }
    return RefuseMissing("target_modules", path);
  }

 private:
  AdapterConfig rest_;  // Without the expressions below.
  std::optional<std::regex> targeted_;
  std::optional<std::regex> excluded_;
  bool unstated_ = false;
};

// A matrix of the model, or the same projection of all of a layer's routed experts, and what the adapter has for it.
struct Module {
  const LoraTarget* target = nullptr;
  const std::vector<std::string>* spellings = nullptr;
  const Pair* factors = nullptr;  // Null if it is not adapted. For routed experts, those of any one expert.
  bool routed = false;
  bool any_part_adapted = false;  // Of the weight that it is a part of.
};

std::vector<Module> ListModules(const ModelTargets& model, const Adapter& adapter) {
  std::vector<Module> modules;
  for (int index = 0; index < model.size(); ++index) {
    const LoraTarget& target = model[index];
    const std::vector<PartFactors>& parts = adapter.targets[index].parts;
    const bool any_own = std::ranges::any_of(parts, [](const PartFactors& part) { return !part.pairs.empty(); });
    const bool any_shared =
        std::ranges::any_of(parts, [](const PartFactors& part) { return static_cast<bool>(part.shared); });
    for (size_t i = 0; i < parts.size(); ++i) {
      const MatrixShard& part = target.base.parts[i];
      modules.push_back({&target, &part.modules, FirstAdapted(parts[i].pairs), target.base.routed(), any_own});
      if (part.shared_modules.empty()) continue;
      modules.push_back(
          {&target, &part.shared_modules, parts[i].shared ? &parts[i].shared : nullptr, false, any_shared});
    }
  }
  return modules;
}

// Finds the modules that the config targets and that have no factors. PEFT matches its config against the trainer's
// names for the modules, and a module has other names in other trainers. So the check takes the trainer's name from the
// adapter's tensors where it can, and tries every name that the model knows where it cannot.
class MissingTargets {
 public:
  MissingTargets(const AdapterConfig& config, const Demands& demands, const std::vector<Module>& modules)
      : config_(config), demands_(demands) {
    for (const Module& module : modules) {
      has_experts_ |= module.routed;
      experts_are_parameters_ |= module.routed && TargetsAllExperts(config, *module.target);
      if (module.factors == nullptr) continue;
      has_expert_factors_ |= module.routed;
      std::string name = ModuleOf(*module.factors);
      if (demands.Covers(name) && !config.target_parameters.Contains(name + ".weight")) {
        TakeExpert(name);
        examples_.try_emplace(KindOf(module), std::move(name));
      }
    }
  }

  Status Check(const Module& module) const {
    if (module.factors != nullptr || (module.target->trainer_may_lack && !module.target->base.routed()))
      return OkStatus();
    if (const std::optional<std::string> name = TargetedParameter(module))
      return RefuseMissing("target_parameters", *name);
    if (const std::optional<std::string> name = TargetedModule(module)) return demands_.Refuse(*name);
    return OkStatus();
  }

 private:
  // The same for the corresponding modules of all layers.
  static std::string KindOf(const Module& module) { return LayerPath(module.spellings->front()).InLayer(""); }

  // Whether "all-linear" stands for the module in every trainer. Routers, the embedding and the head vary. So do the
  // dense and shared MLPs of an MoE model, whose names PEFT redirects to the routed experts under transformers 5.
  bool IsAlwaysLinear(const Module& module) const {
    if (module.target->replaceable) return false;
    return module.routed || !has_experts_ || module.target->stage == LoraStages::kAttention;
  }

  std::optional<std::string> TargetedParameter(const Module& module) const {
    if (!config_.target_parameters.given()) return std::nullopt;
    for (const std::string& name : module.routed ? module.target->base.fused_parameters : *module.spellings) {
      std::string parameter = module.routed ? name : name + ".weight";
      if (config_.target_parameters.Contains(parameter)) return parameter;
    }
    return std::nullopt;
  }

  std::optional<std::string> TargetedModule(const Module& module) const {
    // A trainer that holds the experts as fused parameters has no module for each, whatever target_modules lists.
    if (module.routed && experts_are_parameters_) return std::nullopt;
    const std::vector<std::string> spellings = PossibleNames(module);
    const auto excluded = [this](const std::string& name) { return demands_.Excludes(name); };
    const auto targeted = [this](const std::string& name) { return demands_.Covers(name); };
    std::vector<std::string> names(spellings.size());
    for (int expert = 0; expert < (module.routed ? module.target->base.experts : 1); ++expert) {
      for (size_t i = 0; i < names.size(); ++i) names[i] = ExpertPath(spellings[i], expert);
      const auto found = std::ranges::find_if(names, targeted);
      if (found != names.end() && std::ranges::none_of(names, excluded)) return *found;
    }
    return std::nullopt;
  }

  // The names that the trainer may have had for a module without factors, with "{e}" for an expert's number.
  std::vector<std::string> PossibleNames(const Module& module) const {
    if (const auto example = examples_.find(KindOf(module)); example != examples_.end()) {
      return {LayerPath(example->second).InLayer(LayerPath(module.spellings->front()).layer)};
    }
    if (demands_.unstated() || (config_.all_linear && !IsAlwaysLinear(module))) return {};
    std::vector<std::string> names = *module.spellings;
    if (module.routed && !has_expert_factors_) {
      // The trainer may have had no module for each expert. If it had, they were named as in the released checkpoint.
      names.resize(module.target->trainer_may_lack ? 0 : 1);
    } else if (!module.routed && !module.any_part_adapted && !has_expert_factors_) {
      // With factors on experts, "gate_up_proj" in a config is taken to mean them rather than a fused dense MLP.
      names.insert(names.end(), module.target->fused_modules.begin(), module.target->fused_modules.end());
    }
    return names;
  }

  const AdapterConfig& config_;
  const Demands& demands_;
  bool has_experts_ = false;
  bool experts_are_parameters_ = false;
  bool has_expert_factors_ = false;
  StringMap<std::string> examples_;  // For each kind of module, the adapter's name for one that target_modules covers.
};

// The names to look up for the experts that have no factors. If the config covers the adapted experts under the name
// that the adapter's tensors use, only that name counts: an expert that it leaves out might still match under another.
std::vector<std::string> ExpertSpellings(const Demands& demands, const MatrixShard& part, const Pair& adapted) {
  std::string module = ModuleOf(adapted);
  if (!demands.Covers(module)) return part.modules;
  const size_t leaf = module.rfind('.');
  const size_t number = module.rfind('.', leaf - 1) + 1;
  return {module.replace(number, leaf - number, "{e}")};
}

// Refuses a layer in which only some of the targeted experts have factors.
Status RequireTargetedExperts(const AdapterConfig& config, const Demands& demands, const LoraTarget& target,
                              const MatrixShard& part, const PartFactors& factors) {
  if (std::ranges::all_of(factors.pairs, [](const Pair& pair) { return static_cast<bool>(pair); })) return OkStatus();
  const bool all = TargetsAllExperts(config, target);
  const std::vector<std::string> spellings = ExpertSpellings(demands, part, *FirstAdapted(factors.pairs));
  for (int expert = 0; expert < std::ssize(factors.pairs); ++expert) {
    if (factors.pairs[expert]) continue;
    for (const std::string& module : spellings) {
      const std::string path = ExpertPath(module, expert);
      if (!all && !demands.Covers(path)) continue;
      if (demands.unstated()) return demands.Refuse(path);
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
  if (allowed(module) || (config.ensure_weight_tying && model.TiedTo(site.target))) return true;
  const LoraTarget& target = model[site.target];
  const auto part_allowed = [&](const MatrixShard& part) {
    return std::ranges::any_of(site.kind == Site::Kind::kShared ? part.shared_modules : part.modules, allowed);
  };
  return site.all_parts ? std::ranges::all_of(target.base.parts, part_allowed)
                        : part_allowed(target.base.parts[site.part]);
}

Status CheckAgreement(const AdapterConfig& config, const ModelTargets& model, const Adapter& adapter) {
  RETURN_IF_ERROR(RequireSavedModules(config, model, adapter));
  ASSIGN_OR_RETURN(const Demands demands, Demands::Of(config));
  for (int index = 0; index < model.size(); ++index) {
    const LoraTarget& target = model[index];
    for (size_t i = 0; target.base.routed() && i < target.base.parts.size(); ++i) {
      RETURN_IF_ERROR(
          RequireTargetedExperts(config, demands, target, target.base.parts[i], adapter.targets[index].parts[i]));
    }
  }
  const std::vector<Module> modules = ListModules(model, adapter);
  const MissingTargets missing(config, demands, modules);
  for (const Module& module : modules) RETURN_IF_ERROR(missing.Check(module));
  return OkStatus();
}

}  // namespace moiety

#include "lora/match.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/text.h"
#include "lora/agreement.h"
#include "lora/config.h"
#include "lora/stacks.h"
#include "lora/tensor_key.h"

namespace moiety {
namespace {

template <typename... Parts>
Status Refuse(const HostTensor& tensor, const Parts&... parts) {
  return Invalid("tensor ", Quoted(tensor.name), " ", parts...);
}

// Whether `leaf` names another tensor of a replaceable module, such as a router's bias.
bool IsCompanion(const LoraTarget& target, const std::string& leaf) {
  return std::ranges::any_of(target.companions, [&](const std::string& name) { return name.ends_with("." + leaf); });
}

// A tensor of a router, the embedding or the head that is no LoRA factor.
struct WholeTensor {
  const HostTensor* tensor = nullptr;
  TensorKey key;
  int target = 0;
};

// The factors that the adapter has for one module.
struct ModuleFactors {
  std::string module;  // As the adapter names it, without "base_layer".
  Site site;
  const HostTensor* a = nullptr;
  const HostTensor* b = nullptr;
  const HostTensor* bias = nullptr;

  bool stacked() const { return site.kind >= Site::Kind::kAllExperts; }
};

class Matcher {
 public:
  Matcher(const AdapterConfig& config, const ModelTargets& model, Adapter& adapter, std::vector<TensorUse>* uses)
      : config_(config), model_(model), adapter_(adapter), uses_(uses) {
    adapter.targets.resize(model.size());
    for (int index = 0; index < model.size(); ++index)
      adapter.targets[index].parts.resize(model[index].base.parts.size());
  }

  Status Run() {
    if (adapter_.source.tensors.empty()) return Invalid("it has no tensors");
    group_of_.reserve(adapter_.source.tensors.size());
    for (const HostTensor& tensor : adapter_.source.tensors) RETURN_IF_ERROR(Classify(tensor));
    PlaceWholeTensors();
    RETURN_IF_ERROR(ReportSkipped());
    for (ModuleFactors& group : groups_) {
      RETURN_IF_ERROR(CheckComplete(group));
      if (group.stacked()) RETURN_IF_ERROR(Identify(group));
    }
    for (const ModuleFactors& group : groups_) RETURN_IF_ERROR(group.stacked() ? PlaceStack(group) : PlacePair(group));
    RETURN_IF_ERROR(RefuseUntargetedExperts());
    return CheckAgreement(config_, model_, adapter_);
  }

 private:
  Status Classify(const HostTensor& tensor) {
    StatusOr<TensorKey> key = ParseTensorKey(tensor.name);
    if (!key.ok()) return Refuse(tensor, key.status().message());
    if (const UnadaptedPart* part = model_.FindUnadapted(key->module + ".")) {
      skipped_.push_back(&tensor);
      skipped_parts_.insert(part->description);
      if (uses_ != nullptr) uses_->push_back({&tensor, "skipped", part->description + ", which is never adapted"});
      return OkStatus();
    }
    if (!IsPlainFloat(tensor.dtype) && (key->role != TensorKey::Role::kWhole || key->leaf == "weight")) {
      return Refuse(tensor, "has the type ", NameOf(tensor.dtype), "; save adapters as F32, F16 or BF16");
    }
    if (own_name_.empty()) own_name_ = key->adapter;
    if (!key->adapter.empty() && key->adapter != own_name_) {
      return Refuse(tensor, "belongs to the adapter ", Quoted(key->adapter), ", and others to ", Quoted(own_name_),
                    "; send one adapter at a time");
    }
    return key->role == TensorKey::Role::kWhole ? AddWhole(tensor, *key) : AddFactor(tensor, *key);
  }

  Status ReportSkipped() {
    if (skipped_.empty()) return OkStatus();
    const std::string parts = absl::StrJoin(skipped_parts_, " or ");
    if (skipped_.size() == adapter_.source.tensors.size()) {
      return Refuse(*skipped_[0], "and all others are for ", parts, ", which is never adapted");
    }
    adapter_.warnings.push_back(absl::StrCat("skipped ", skipped_.size(), " tensors such as ",
                                             Quoted(skipped_[0]->name), ": ", parts,
                                             " is never adapted, and changes no result"));
    return OkStatus();
  }

  Status AddFactor(const HostTensor& tensor, const TensorKey& key) {
    const auto [found, fresh] = group_of_.try_emplace(key.module, groups_.size());
    if (fresh) {
      const std::string_view module = WithoutBaseLayer(key.module);
      const std::optional<Site> site = model_.Find(module);
      if (!site) {
        return Refuse(tensor, "matches no module of the model", model_.Suggest(module),
                      " (check that the adapter was trained on this model)");
      }
      groups_.push_back({std::string(module), *site});
    }
    ModuleFactors& group = groups_[found->second];
    const LoraTarget& target = model_[group.site.target];
    if (group.site.kind == Site::Kind::kOneExpert && group.site.expert >= target.base.experts) {
      return Refuse(tensor, "is for expert ", group.site.expert, ", but the model has ", target.base.experts);
    }
    if (key.embedding && target.base.axis != ShardAxis::kEmbedding) return Refuse(tensor, "is not on an embedding");
    const bool is_a = key.role == TensorKey::Role::kA;
    const HostTensor*& place = is_a ? group.a : key.role == TensorKey::Role::kB ? group.b : group.bias;
    if (place != nullptr) return Refuse(tensor, "repeats ", Quoted(place->name));
    place = &tensor;
    return OkStatus();
  }

  Status AddWhole(const HostTensor& tensor, const TensorKey& key) {
    const std::optional<Site> site = model_.Find(key.module);
    const bool weight = key.leaf == "weight";
    if (!site || !model_[site->target].replaceable || !(weight || IsCompanion(model_[site->target], key.leaf))) {
      return Refuse(tensor, "is not a LoRA factor, and an adapter can replace only the weight of a router, the ",
                    "embedding or the head (modules_to_save); leave it out, or push it as a base weight");
    }
    const MatrixShard& part = model_[site->target].base.parts[0];
    const bool embedding = model_[site->target].base.axis == ShardAxis::kEmbedding;
    const Shape stored = embedding ? Shape{part.in, part.out} : Shape{part.out, part.in};
    if (weight && tensor.shape != stored) {  // Other tensors are checked when they are compared with the base.
      return Refuse(tensor, "has the shape ", ShapeText(tensor.shape), ", but the model's is ", ShapeText(stored),
                    "; serve the model that the adapter was trained on, resized if its vocabulary was");
    }
    const auto [first, fresh] =
        wholes_.try_emplace({ParameterOf(site->target, key.leaf), key.copy}, WholeTensor{&tensor, key, site->target});
    return fresh ? OkStatus() : Refuse(tensor, "repeats ", Quoted(first->second.tensor->name));
  }

  std::string ParameterOf(int target, const std::string& leaf) const {
    return absl::StrCat(model_[target].base.parts[0].modules.front(), ".", leaf);
  }

  // The tensor that PEFT would load into the module, if the adapter has one.
  const WholeTensor* FindWhole(int target, const std::string& leaf) const {
    for (const TensorKey::Copy copy : {TensorKey::Copy::kPlain, TensorKey::Copy::kTrained}) {
      if (const auto found = wholes_.find({ParameterOf(target, leaf), copy}); found != wholes_.end())
        return &found->second;
    }
    return nullptr;
  }

  void PlaceWholeTensors() {
    for (const auto& [name, whole] : wholes_) {
      const auto& [tensor, key, target] = whole;
      const bool weight = key.leaf == "weight";
      const bool in_use = FindWhole(target, key.leaf) == &whole;
      const bool saved = in_use && weight && config_.SavesModule(key.module).has_value();
      std::vector<int> replaced;  // If it differs from the base weight.
      if (in_use && weight && !saved) replaced.push_back(target);
      // In the trainer, an untrained copy of a tied weight was both the embedding and the head.
      const std::optional<int> tied = model_.TiedTo(target);
      const bool untrained = !replaced.empty() || key.copy == TensorKey::Copy::kOriginal;
      if (weight && untrained && tied && FindWhole(*tied, key.leaf) == nullptr) replaced.push_back(*tied);

      const bool compared = !replaced.empty() || (in_use && !weight);
      if (saved) adapter_.targets[target].replacement = tensor;
      if (compared) adapter_.copies.push_back({tensor, name.first, std::move(replaced)});
      if (uses_ == nullptr) continue;
      const char* role = saved ? "replacement" : compared ? "base copy" : "skipped";
      uses_->push_back({tensor, role, model_[target].base.parts[0].modules.front()});
    }
  }

  Status CheckComplete(const ModuleFactors& group) const {
    if (group.a == nullptr || group.b == nullptr) {
      const HostTensor* present = group.a != nullptr ? group.a : group.b != nullptr ? group.b : group.bias;
      return Refuse(*present, "comes without its ", group.a == nullptr ? "lora_A" : "lora_B", "; send both factors");
    }
    const ShardAxis cut = model_[group.site.target].base.axis;
    const bool takes_bias = !group.stacked() && cut != ShardAxis::kEmbedding;
    if (group.bias == nullptr) {
      if (!config_.lora_bias || !takes_bias) return OkStatus();
      return Refuse(*group.b, "comes without its lora_B.bias, though \"lora_bias\" is set; send it, or unset that");
    }
    if (!config_.lora_bias) return Refuse(*group.bias, "is a bias, but \"lora_bias\" is not set in the config");
    if (!takes_bias || cut == ShardAxis::kHeads) {
      return Refuse(*group.bias,
                    "is not applied: kv_b_proj, wo_a, embeddings and stacked experts take no \"lora_bias\"; ",
                    "train without it, or without this target");
    }
    return OkStatus();
  }

  StackShape ShapeOf(const Site& site) const {
    const LoraTarget& target = model_[site.target];
    const MatrixShard& part = target.base.parts[site.part];
    return {target.base.experts, part.out * (site.kind == Site::Kind::kFused ? 2 : 1), part.in};
  }

  // Without a gate, the up projection has the shape of the down projection reversed. So only the version of PEFT tells
  // them apart.
  Status IdentifyUngated(ModuleFactors& group) const {
    const Site up = {Site::Kind::kAllExperts, group.site.target};
    const Stack stack = {*group.a, *group.b};
    const std::optional<bool> reversed = stack.flat() ? config_.Reverses(false) : false;
    if (ShapeOf(up).in == ShapeOf(up).out) {
      return Refuse(*group.a, "is on square experts without a gate, so its shape does not show which projection it ",
                    "adapts; put \"up_proj\" or \"down_proj\" after \"experts\" in its name");
    }
    if (!reversed) {
      return Refuse(*group.a, "is on experts without a gate, so its shape fits either projection; set ",
                    "\"peft_version\" in the config to the version that trained it");
    }
    const bool is_up = stack.Rank(ShapeOf(up), *reversed).has_value();
    group.module += is_up ? ".up_proj" : ".down_proj";
    group.site = is_up ? up : Site{Site::Kind::kAllExperts, group.site.down};
    return OkStatus();
  }

  // PEFT's names do not say which projection a stack adapts, or which way round it is stored, but its shapes do.
  Status Identify(ModuleFactors& group) {
    const Stack stack = {*group.a, *group.b};
    std::vector<Site> candidates = {group.site};
    if (group.site.kind == Site::Kind::kContainer && model_[group.site.target].base.ungated) {
      RETURN_IF_ERROR(IdentifyUngated(group));
      candidates = {group.site};
    } else if (group.site.kind == Site::Kind::kContainer) {
      candidates = {{Site::Kind::kFused, group.site.target}, {Site::Kind::kAllExperts, group.site.down}};
    }
    std::string expected;
    for (const Site& site : candidates) {
      const StackShape shape = ShapeOf(site);
      const bool usual = stack.Rank(shape, false).has_value();
      const bool reversed = stack.Rank(shape, true).has_value();
      absl::StrAppend(&expected, expected.empty() ? "" : " or ", ShapeText({shape.out, shape.in}));
      if (!usual && !reversed) continue;
      if (stack.flat() && usual != reversed) reversed_ = reversed;
      if (candidates.size() > 1) group.module += site.kind == Site::Kind::kFused ? ".gate_up_proj" : ".down_proj";
      group.site = site;
      return OkStatus();
    }
    return Refuse(*group.a, ShapeText(group.a->shape), " and its lora_B ", ShapeText(group.b->shape), " do not fit ",
                  model_[group.site.target].base.experts, " experts of [out, in] = ", expected,
                  ": they must be [E * r, in] and [out, E * r], or [E or 1, r, in] and [E or 1, out, r]");
  }

  StatusOr<float> ScaleOf(const ModuleFactors& group, int64_t rank) const {
    Scaling scaling = config_.ScalingOf(group.module);
    if (config_.target_parameters.given()) {
      const std::string parameter = group.module + ".weight";
      if (config_.target_parameters.Contains(parameter)) scaling = config_.ScalingOf(parameter);
    }
    if (rank == scaling.rank) return scaling.scale;
    return Refuse(*group.a, "has rank ", rank, ", but \"r\" and \"rank_pattern\" give ", scaling.rank, " for ",
                  Quoted(group.module), ", so its scale is unknown; use the config that it was trained with");
  }

  // The unsharded shape of part `index` of a site. For a mixed-in shared MLP it covers all slices.
  StackShape MatrixOf(const Site& site, int index) const {
    const LoraTarget& target = model_[site.target];
    StackShape shape = {1, target.base.parts[index].out, target.base.parts[index].in};
    if (site.kind == Site::Kind::kShared)
      (target.base.precedes_activation() ? shape.out : shape.in) *= target.base.shared_experts;
    return shape;
  }

  Status PlacePair(const ModuleFactors& group) {
    const Site& site = group.site;
    const LoraTarget& target = model_[site.target];
    const int parts = site.all_parts ? static_cast<int>(target.base.parts.size()) : 1;
    int64_t out = 0;
    for (int i = 0; i < parts; ++i) out += MatrixOf(site, site.part + i).out;
    const int64_t in = MatrixOf(site, site.part).in;
    const int64_t rank = group.a->shape.empty() ? 0 : group.a->shape[0];
    for (const auto& [tensor, shape] : {std::pair(group.a, Shape{rank, in}), std::pair(group.b, Shape{out, rank}),
                                        std::pair(group.bias, Shape{out})}) {
      if (tensor == nullptr || tensor->shape == shape) continue;
      return Refuse(*tensor, "has the shape ", ShapeText(tensor->shape), ", but rank ", rank, " on this model needs ",
                    ShapeText(shape), "; check that the adapter was trained on it, and is whole rather than a shard");
    }
    ASSIGN_OR_RETURN(const float scale, ScaleOf(group, rank));
    if (site.kind != Site::Kind::kOneExpert && !IsExpected(config_, model_, site, group.module))
      return Untargeted(group);

    const Pair whole = {Matrix::Of(*group.a), Matrix::Of(*group.b),
                        group.bias != nullptr ? Matrix::Of(*group.bias) : Matrix{}, scale};
    const bool interleaved = site.all_parts && site.kind == Site::Kind::kOneExpert && target.base.interleaved;
    Range rows;
    for (int index = site.part; index < site.part + parts; ++index) {
      PartFactors& factors = adapter_.targets[site.target].parts[index];
      if (site.kind != Site::Kind::kShared) factors.pairs.resize(std::max(target.base.experts, 1));
      Pair& place = site.kind == Site::Kind::kShared ? factors.shared : factors.pairs[site.expert];
      if (place) return Repeats(group, place);
      rows = {rows.end(), MatrixOf(site, index).out};
      const auto own = [&](const Matrix& all) { return interleaved ? all.EveryNthRow(index, parts) : all.Rows(rows); };
      place = {whole.a, own(whole.b), whole.bias ? own(whole.bias.Transposed()).Transposed() : Matrix{}, scale};
      factors.fused |= site.all_parts && site.kind == Site::Kind::kOneExpert;
    }
    if (uses_ != nullptr) {
      Note(group, ExpertPath(PathOf(site, parts), site.expert), site.kind == Site::Kind::kOneExpert ? "per expert" : "",
           whole);
    }
    return OkStatus();
  }

  // For reports: the released path of a site's first part, then "+" and the last segment of each further part.
  std::string PathOf(const Site& site, int parts) const {
    std::string name;
    for (int index = site.part; index < site.part + parts; ++index) {
      const MatrixShard& part = model_[site.target].base.parts[index];
      const std::string& module = (site.kind == Site::Kind::kShared ? part.shared_modules : part.modules).front();
      name += name.empty() ? module : "+" + module.substr(module.rfind('.') + 1);
    }
    return name;
  }

  // Exporters that split fused experts often keep a config that names no single expert's projection. So an expert's
  // factors are refused only if the config excludes that expert, or targets the same projection of other experts.
  Status RefuseUntargetedExperts() const {
    StringMap<bool> targeted;  // By the last segment of the path.
    std::vector<const ModuleFactors*> left_out;
    const auto leaf = [](const ModuleFactors& group) { return group.module.substr(group.module.rfind('.') + 1); };
    for (const ModuleFactors& group : groups_) {
      if (group.site.kind != Site::Kind::kOneExpert || TargetsAllExperts(config_, model_[group.site.target])) continue;
      const Targeted answer = config_.TargetsModule(group.module);
      targeted[leaf(group)] |= answer == Targeted::kYes;
      if (answer == Targeted::kNo) left_out.push_back(&group);
    }
    for (const ModuleFactors* group : left_out) {
      if (targeted[leaf(*group)] || config_.exclude_modules.Contains(group->module)) return Untargeted(*group);
    }
    return OkStatus();
  }

  StatusOr<bool> IsReversed(const ModuleFactors& group) const {
    const Stack stack = {*group.a, *group.b};
    const bool usual = stack.Rank(ShapeOf(group.site), false).has_value();
    if (!usual || !stack.Rank(ShapeOf(group.site), true)) return !usual;
    if (reversed_) return *reversed_;
    if (const std::optional<bool> known = config_.Reverses(model_[group.site.target].base.interleaved)) return *known;
    return Refuse(*group.a, "is on square experts, so its shape does not show which way round PEFT stored it; set ",
                  "\"peft_version\" in the config to the version that trained it");
  }

  Status PlaceStack(const ModuleFactors& group) {
    const Stack stack = {*group.a, *group.b};
    ASSIGN_OR_RETURN(const bool reversed, IsReversed(group));
    const std::vector<Pair> pairs = stack.Split(ShapeOf(group.site), reversed, config_.b_layout == BLayout::kByExpert);
    if (config_.b_layout == BLayout::kUnknown && stack.flat() && pairs[0].rank() > 1) {
      return Refuse(
          *group.b, "was trained by Unsloth, whose versions order its columns in two ways, and the config does ",
          "not say which; set \"lora_B_layout\" to \"grouped_by_expert\" if it was trained with an unsloth_zoo ",
          "from before September 2026, and otherwise to \"rank_major\"");
    }
    ASSIGN_OR_RETURN(const float scale, ScaleOf(group, pairs[0].a.rows));
    const LoraTarget& target = model_[group.site.target];
    const bool fused = group.site.kind == Site::Kind::kFused;
    for (int half = 0; half < (fused ? 2 : 1); ++half) {
      PartFactors& factors = adapter_.targets[group.site.target].parts[group.site.part + half];
      for (const Pair& other : factors.pairs) {
        if (other) return Repeats(group, other);
      }
      const int64_t out = target.base.parts[0].out;
      for (const Pair& pair : pairs) {
        const Matrix b =
            fused && target.base.interleaved ? pair.b.EveryNthRow(half, 2) : pair.b.Rows({half * out, out});
        factors.pairs.push_back({pair.a, b, {}, scale});
      }
      factors.one_a = pairs.front().a == pairs.back().a;
      factors.one_b = pairs.front().b == pairs.back().b;
      factors.fused = fused;
    }
    if (uses_ != nullptr) NoteStack(group, reversed);
    return OkStatus();
  }

  static Status Untargeted(const ModuleFactors& group) {
    return Refuse(*group.a, "adapts a module that \"target_modules\" and the fields that narrow it leave out, so ",
                  "PEFT would ignore it; use the config that it was trained with");
  }

  static Status Repeats(const ModuleFactors& group, const Pair& other) {
    return Refuse(*group.a, "adapts the same weight as ", Quoted(other.a.tensor->name), "; keep one of them");
  }

  void NoteStack(const ModuleFactors& group, bool reversed) {
    const PartFactors& factors = adapter_.targets[group.site.target].parts[group.site.part];
    std::string layout = factors.one_a || factors.one_b ? "shared-outer" : "stacked";
    if (group.a->shape.size() == 2) {
      layout = absl::StrCat("fused", reversed ? ", reversed" : "",
                            config_.b_layout == BLayout::kByExpert ? ", B by expert" : "");
    }
    Note(group, PathOf(group.site, factors.fused ? 2 : 1), layout, factors.pairs[0]);
  }

  void Note(const ModuleFactors& group, const std::string& module, const std::string& layout, const Pair& pair) {
    for (const auto& [tensor, role] :
         {std::pair(group.a, "A"), std::pair(group.b, "B"), std::pair(group.bias, "bias")}) {
      if (tensor != nullptr) uses_->push_back({tensor, role, module, layout, pair.rank(), pair.scale});
    }
  }

  const AdapterConfig& config_;
  const ModelTargets& model_;
  Adapter& adapter_;
  std::vector<TensorUse>* uses_;
  std::optional<bool> reversed_;  // The orientation that the shapes of any stack have revealed.
  std::string own_name_;          // The adapter's name within its tensors' names, if they have one.
  std::vector<const HostTensor*> skipped_;
  std::set<std::string> skipped_parts_;  // The descriptions of the unadapted parts that those tensors are for.
  std::vector<ModuleFactors> groups_;
  StringMap<size_t> group_of_;
  std::map<std::pair<std::string, TensorKey::Copy>, WholeTensor> wholes_;  // By the base model's name for the tensor.
};

}  // namespace

StatusOr<std::shared_ptr<Adapter>> MatchAdapter(std::string_view config, TensorSet tensors, const ModelTargets& model,
                                                std::vector<TensorUse>* uses) {
  ASSIGN_OR_RETURN(const AdapterConfig parsed, ParseAdapterConfig(config));
  auto adapter = std::make_shared<Adapter>();
  adapter->source = std::move(tensors);
  RETURN_IF_ERROR(Matcher(parsed, model, *adapter, uses).Run());
  return adapter;
}

}  // namespace moiety

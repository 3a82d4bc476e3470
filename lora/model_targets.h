// An index of a model's LoRA targets by every module path that trainers use for them.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lora/patterns.h"
#include "lora/target.h"

namespace moiety {

// The part of a model that a module path names. `target` is an index into ModelTargets.
struct Site {
  enum class Kind {
    kDense,
    kShared,      // A projection of the shared MLP, under mix placement.
    kOneExpert,   // A projection of one routed expert.
    kAllExperts,  // A projection of every routed expert.
    kFused,       // Gate and up of every routed expert.
    kContainer,   // The experts' module: `target` is their gate and up, or up alone, and `down` their down projection.
  };
  Kind kind = Kind::kDense;
  int target = 0;
  int part = 0;
  int expert = 0;
  int down = 0;
  bool all_parts = false;  // The path names all parts of a weight as one matrix, as gate_up_proj does.
};

class ModelTargets {
 public:
  // `targets` must outlive this. With `tied`, the embedding and the head are one weight.
  ModelTargets(const std::deque<LoraTarget>& targets, bool tied, const std::vector<UnadaptedPart>& unadapted = {});

  int size() const { return static_cast<int>(targets_.size()); }
  const LoraTarget& operator[](int index) const { return targets_[index]; }

  // The path may have any of the prefixes that outer models add, or none.
  std::optional<Site> Find(std::string_view path) const;
  // For an error message, `; did you mean "x"?`, or "" if no known path is close.
  std::string Suggest(std::string_view path) const;

  // The unadapted part that the path lies in, or null.
  const UnadaptedPart* FindUnadapted(std::string_view path) const;

  bool IsVocabulary(int target) const { return target == embedding_ || target == head_; }
  // If the embedding and the head are tied, returns the one for the other.
  std::optional<int> TiedTo(int target) const;

 private:
  void AddExperts(int index);

  const std::deque<LoraTarget>& targets_;
  bool tied_;
  int embedding_ = -1;
  int head_ = -1;
  std::vector<UnadaptedPart> unadapted_ = {{"mtp.", kDraftHeadPart}};
  StringMap<Site> sites_;
};

// `module` with "{e}" filled in.
std::string ExpertPath(std::string module, int expert);

}  // namespace moiety

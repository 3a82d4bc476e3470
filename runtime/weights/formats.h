// Which format each matrix is stored in: the checkpoint's, or without one what the config implies.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/names.h"
#include "core/safetensors.h"
#include "core/weight.h"

namespace moiety {

inline constexpr char kSupportedQuantisation[] = "only block FP8 (E4M3, 128 x 128) and MXFP4 experts are supported";

const char* NameOf(WeightFormat format);
// Such as "FP8 and MXFP4", or the name of kPlain if there is no other.
std::string NamesOfPacked(const std::set<WeightFormat>& formats);
// The format whose codes have this type in a checkpoint.
WeightFormat FormatOfType(DType dtype);

// Refuses a tensor that only another quantisation has, such as GPTQ's "qweight".
Status RefuseForeignTensor(const std::string& name);

// What a config says.
struct Quantisation {
  WeightFormat dense = WeightFormat::kPlain;
  WeightFormat experts = WeightFormat::kPlain;  // Routed.
  bool power_of_two_scales = false;
  bool overridden = false;            // By --hf-overrides.
  std::vector<std::string> excluded;  // Runs of segments of module paths; "*" is any one segment.
};

class Formats {
 public:
  Formats() = default;
  // `checkpoint` is optional, and need not outlive the call.
  static StatusOr<Formats> Make(Quantisation config, const TensorSet* checkpoint, Renames renames);

  // Of a matrix with these module paths, and for routed experts these fused parameters.
  WeightFormat Of(const std::vector<std::string>& modules, const std::vector<std::string>& fused, bool routed) const;
  // The most inputs that share a scale in any dense matrix, or in any routed expert; 1 if none is packed.
  int Group(bool routed) const { return routed ? routed_group_ : dense_group_; }
  bool power_of_two_scales() const { return config_.power_of_two_scales; }

 private:
  std::optional<WeightFormat> Stored(const std::string& name) const;
  bool Excluded(const std::string& module) const;
  void Note(WeightFormat format, bool routed);

  Quantisation config_;
  Renames renames_;
  std::unordered_map<std::string, DType> types_;  // By released name, with "{e}" for expert 0.
  int dense_group_ = 1;
  int routed_group_ = 1;
};

}  // namespace moiety

// Decides whether each matrix is stored in floats, FP8, MXFP4 or INT4. The checkpoint's tensors decide, or without a
// checkpoint the config does, or --quantization. A matrix that is not in floats is called packed: it has codes and
// scales.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/names.h"
#include "core/safetensors.h"
#include "core/weight.h"

namespace re2 {
class RE2;
}  // namespace re2

namespace moiety {

inline constexpr char kSupportedQuantisation[] =
    "only FP8 (E4M3, with a scale for each block of 128 x 128, row or matrix), and experts in MXFP4 or in "
    "compressed-tensors' INT4 with groups of 32, are supported";
// What follows a module's path in the name of its INT4 codes. Those of other formats are its ".weight".
inline constexpr char kInt4CodesLeaf[] = ".weight_packed";

const char* NameOf(WeightFormat format);
// Such as "FP8 and MXFP4", or the name of kPlain if there is no other.
std::string NamesOfPacked(const std::set<WeightFormat>& formats);
// The format of a checkpoint's ".weight" of this type.
WeightFormat FormatOfType(DType dtype);

// Refuses a tensor that only another quantisation has, such as GPTQ's "qweight".
Status RefuseForeignTensor(const std::string& name);

// What config.json says about quantisation.
struct Quantisation {
  WeightFormat dense = WeightFormat::kPlain;
  WeightFormat experts = WeightFormat::kPlain;  // Of the routed experts.
  int fp8_block_rows = kFp8Group;               // How many rows share their scales: 128, or 1.
  bool power_of_two_scales = false;
  bool compressed_tensors = false;
  bool model_optimizer = false;       // NVIDIA's. Its scales for activations and for the KV cache are skipped.
  bool overridden = false;            // --hf-overrides changed it.
  bool on_load = false;               // --quantization: the checkpoint's floats are packed as they load.
  std::vector<std::string> excluded;  // Modules left in floats, as runs of path segments; "*" matches any one.
  std::vector<std::string> excluded_expressions;  // The same, as regular expressions for the start of a path.
};

class Formats {
 public:
  Formats() = default;
  // `checkpoint` is optional, and need not outlive the call.
  static StatusOr<Formats> Make(Quantisation config, const TensorSet* checkpoint, Renames renames);

  // The format of the matrix that has these module paths and, for routed experts, these fused names.
  WeightFormat Of(const std::vector<std::string>& modules, const std::vector<std::string>& fused, bool routed) const;
  // The most inputs that share one scale in any routed expert, or in any dense matrix. It is 1 if none is packed.
  int Group(bool routed) const { return routed ? routed_group_ : dense_group_; }
  // How many rows of a checkpoint's matrix share their scales.
  int BlockRows(WeightFormat format) const { return format == WeightFormat::kFp8 ? config_.fp8_block_rows : 1; }
  bool has_int4() const { return config_.experts == WeightFormat::kInt4; }
  bool model_optimizer() const { return config_.model_optimizer; }
  bool on_load() const { return config_.on_load; }
  bool power_of_two_scales() const { return config_.power_of_two_scales; }

 private:
  std::optional<WeightFormat> Stored(const std::string& name) const;
  bool Excluded(const std::string& module) const;
  void Note(WeightFormat format, bool routed);

  Quantisation config_;
  Renames renames_;
  std::vector<std::shared_ptr<const re2::RE2>> excluded_expressions_;
  std::unordered_map<std::string, DType> types_;  // By released name, with "{e}" for expert 0.
  int dense_group_ = 1;
  int routed_group_ = 1;
};

}  // namespace moiety

// What `moiety inspect` finds, as plain data, and the functions that print it as text or as JSON.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/safetensors.h"

namespace moiety {

struct InspectedTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  std::string maps_to;  // The model's name for what it fills. Empty if it is refused.
  std::string use;      // "weight", "skipped", "refused", or an adapter tensor's role.
  std::string detail;   // Why it is skipped or refused, or an expert layout.
  int rank = 0;
  float scale = 0;
};

struct InspectedAdapter {
  std::string name;
  std::string folder;
  int64_t bytes = 0;
  std::vector<InspectedTensor> tensors;
  std::vector<std::string> warnings;
  std::string error;
};

struct InspectedRank {
  int64_t weight_bytes = 0;
  int64_t adapter_bytes = 0;
  int64_t kv_bytes_per_token = 0;
  std::vector<int64_t> packed_bytes;  // What each adapter fills of an adapter slot.
  int64_t state_bytes = 0;            // Of one recurrent state.
};

struct Inspection {
  std::string model_type;
  int layers = 0;
  int moe_layers = 0;
  int experts = 0;
  int64_t parameters = 0;
  std::map<std::string, int64_t> packed_parameters;  // How many are in each packed format. The others are in `dtype`.
  DType dtype = DType::kBF16;
  int tensor_parallel_size = 1;
  int data_parallel_size = 1;
  bool expert_parallel = false;
  bool has_checkpoint = false;  // Without one, `tensors` are those that the config calls for.
  std::vector<InspectedTensor> tensors;
  std::vector<InspectedAdapter> adapters;
  int adapter_slots = 0;
  std::string slots_summary;
  int64_t step_bytes = 0;  // On each rank; see step_memory.h.
  std::vector<InspectedRank> ranks;
};

std::string InspectionText(const Inspection& inspection, bool all_tensors);
std::string InspectionJson(const Inspection& inspection);

}  // namespace moiety

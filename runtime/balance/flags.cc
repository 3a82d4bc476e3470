#include "runtime/balance/flags.h"

#include <tuple>

namespace moiety {

Status CheckBalanceFlags(const EngineOptions& options) {
  using Setting = std::tuple<const char*, int64_t>;
  for (const auto& [flag, value] :
       {Setting{"--eplb-step-interval", options.eplb_step_interval},
        Setting{"--eplb-window-size", options.eplb_window_size}, Setting{"--eplb-move-bytes", options.eplb_move_bytes},
        Setting{"--eplb-groups", options.eplb_groups}}) {
    if (value < 0) return Invalid(flag, " must be positive, not ", value);
    if (value > 0 && !options.enable_eplb) return Invalid(flag, " has no effect without --enable-eplb");
  }
  if (options.num_redundant_experts < 0) {
    return Invalid("--num-redundant-experts cannot be negative: ", options.num_redundant_experts);
  }
  for (const auto& [flag, value] : {Setting{"--enable-eplb", options.enable_eplb},
                                    Setting{"--num-redundant-experts", options.num_redundant_experts},
                                    Setting{"--expert-map", !options.expert_map.empty()}}) {
    if (value != 0 && !options.enable_expert_parallel) {
      return Invalid(flag, " needs --enable-expert-parallel; without it every rank holds a slice of every expert");
    }
  }
  return OkStatus();
}

}  // namespace moiety

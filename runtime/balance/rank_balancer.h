// Every rank's half of expert balancing: it handles the commands that read expert loads and move experts. Arriving
// experts collect in a move buffer, and are copied into their expert slots all at once when their layer switches.
#pragma once

#include <functional>
#include <memory>

#include "runtime/worker/worker.h"

namespace moiety {

// Called on every rank's main thread once a layer has switched, to queue whatever else follows its experts, such as
// adapter factors.
using LayerSwitched = std::function<Status(int moe_layer)>;

class RankBalancer {
 public:
  // Collective, between Worker::Load and Worker::Start. Under --enable-eplb it reserves the move buffer. It must
  // live as long as the worker runs commands.
  static StatusOr<std::unique_ptr<RankBalancer>> Create(Worker& worker, LayerSwitched layer_switched);
  virtual ~RankBalancer() = default;
};

}  // namespace moiety

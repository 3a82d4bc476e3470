// Describes the work on one cut to an Importer, for a tensor that lies in device memory.
#pragma once

#include "kernels/importer.h"
#include "runtime/sync/manifest.h"
#include "runtime/weights/loader.h"

namespace moiety {

// `target` has the shape and type of the cut's region.
Import ImportOf(const Cut& cut, const Arrival& tensor, View target);

}  // namespace moiety

// `moiety generate`: a file of requests in, a file of results out.
#pragma once

#include "core/status.h"
#include "parallel/world.h"
#include "runtime/batch/generate_options.h"
#include "runtime/options/options.h"

namespace moiety {

// Every rank calls it. It returns CANCELLED if a signal ended the job early.
Status RunGenerate(const GenerateOptions& generate, const EngineOptions& options, World& world);

}  // namespace moiety

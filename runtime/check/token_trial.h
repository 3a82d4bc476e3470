// The part of `moiety check` that tries the token exchange of expert parallelism.
#pragma once

#include "parallel/token_exchange.h"
#include "runtime/check/trial.h"
#include "runtime/options/options.h"

namespace moiety {

// Collective. Sends the tokens of a decode step, and of a prefill, through a layer of small experts that are spread
// over the ranks. Each rank also runs all the experts itself, and so knows what should come back.
Status CheckTokenExchange(const CheckContext& context, const EngineOptions& options, const Topology& topology,
                          int ranks_per_host, ExchangeLinks links);

}  // namespace moiety

// The part of `moiety check` that tries the links on their own: rank 0's control messages, each GPU's link to its host,
// and the link between every two ranks.
#pragma once

#include "parallel/communicator.h"
#include "runtime/check/nccl_log.h"
#include "runtime/check/trial.h"

namespace moiety {

// All three are collective.
void CheckControlMessages(const CheckContext& context);
Status CheckHostCopies(const CheckContext& context);
// `all` must be the only communicator so far, since NCCL's log numbers ranks within each.
Status CheckRankPairs(const CheckContext& context, Communicator& all, const NcclLog& log);

}  // namespace moiety

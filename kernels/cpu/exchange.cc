// Backend::Dispatch and Backend::Combine on the CPU, a row at a time.
#include <algorithm>

#include "kernels/cpu/ops.h"
#include "kernels/cpu/simd.h"
#include "kernels/exchange_args.h"

namespace moiety::cpu {
namespace {

// A row of one holder's buffer, given the first holder's.
template <typename T>
T* RowOfHolder(const View& first, int64_t row, const ExpertHolders& holders, int holder) {
  return reinterpret_cast<T*>(first.Rows(row, 1).as<char>() + holder * holders.stride_bytes);
}

bool HoldsAny(const ExpertHolders& holders, int holder, const int32_t* slots, int64_t count) {
  return std::any_of(slots, slots + count, [&](int32_t slot) { return holders.Of(slot) == holder; });
}

}  // namespace

void Dispatch(const Threads& threads, const DispatchArgs& args) {
  const Tokens& tokens = args.tokens;
  const Tokens& inbox = args.inbox;
  const ExpertHolders& holders = args.holders;
  const int64_t k = inbox.routes.slots.cols;
  threads.ForRows(inbox.x, [&](int64_t r) {
    for (int holder = 0; holder < holders.count; ++holder) {
      auto* slots = RowOfHolder<int32_t>(inbox.routes.slots, r, holders, holder);
      int32_t& adapter = *RowOfHolder<int32_t>(inbox.adapters, r, holders, holder);
      if (r >= tokens.rows()) {
        std::fill_n(slots, k, -1);
        adapter = -1;
        continue;
      }
      std::copy_n(RowOf<int32_t>(tokens.routes.slots, r), k, slots);
      std::copy_n(RowOf(tokens.routes.weights, r), k, RowOfHolder<float>(inbox.routes.weights, r, holders, holder));
      adapter = *RowOf<int32_t>(tokens.adapters, r);
      if (HoldsAny(holders, holder, slots, k))
        std::copy_n(RowOf(tokens.x, r), inbox.x.cols, RowOfHolder<float>(inbox.x, r, holders, holder));
    }
  });
}

void Combine(const Threads& threads, const CombineArgs& args) {
  const int64_t k = args.slots.cols;
  const bool sums = args.out.rows == args.slots.rows;
  threads.ForRows(args.out, [&](int64_t r) {
    const int64_t token = sums ? r : r / k;
    const int32_t* slots = RowOf<int32_t>(args.slots, token);
    const Range routes = sums ? Range{0, k} : Range{r % k, 1};
    std::fill_n(RowOf(args.out, r), args.out.cols, 0.0F);
    for (int64_t j = routes.begin; j < routes.end(); ++j) {
      const int holder = args.holders.Of(slots[j]);
      if (holder < 0 || (!args.each_route && HoldsAny(args.holders, holder, slots, j))) continue;
      const int64_t place = args.places ? RowOf<int32_t>(args.places, token)[holder] : token;
      const int64_t row = args.each_route ? place * k + j : place;
      AddScaled(RowOfHolder<float>(args.results, row, args.holders, holder), 1, args.out.cols, RowOf(args.out, r));
    }
  });
}

}  // namespace moiety::cpu

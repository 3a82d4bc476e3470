// LoRA inside the matrix-vector kernels, where a kernel of its own would take as long as the base product.
//
// The finishers (see stream.cuh) do it all while the base weights stream. In the grid's first blocks each warp shrinks
// (multiplies a token by rows of A). All blocks wait for those, and each thread then expands (multiplies by a row of B)
// for its own output. Blocks start in order, so a few of the first are sure to be running, and all are if the process
// has the multiprocessors to itself.
//
// Besides what stream.cuh lists, a stage has ExpertOf(route), which is -1 for a route to skip, and InputOf(route), its
// row in shared memory.
#pragma once

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/stream_outputs.cuh"

namespace moiety::cuda::MOIETY_TIER {

// Waits until other blocks have raised `counter` to `least`, and sees what they wrote before.
__device__ __forceinline__ void AwaitCount(const uint32_t* counter, uint32_t least) {
  for (uint32_t count = 0, tries = 0; count < least; ++tries) {
    if (tries == 1 << 26) __trap();
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  }
}

// Where a product's shrink stage runs and leaves its result. Empty if the product has no adapters.
struct ShrinkPlan {
  ShrinkPlan(Context& context, Scratch& scratch, const Product& p, int blocks, bool alone) {
    constexpr int kBlocksSureToRun = 8;
    elements = p.rows.count * p.adapters.parts * p.adapters.max_rank;
    if (elements == 0) return;
    shrinkers = std::min({elements, blocks, alone ? blocks : kBlocksSureToRun});
    last_count = shrinkers + blocks - 1;
    counter = reinterpret_cast<uint32_t*>(context.counters());
    shrunk = scratch.Take<float>(elements);
  }

  int elements = 0;   // Of `shrunk`.
  int shrinkers = 0;  // The grid's first blocks.
  // Counts the blocks that have shrunk, and then all that have seen that. After `last_count` it wraps round to zero.
  uint32_t last_count = 0;
  uint32_t* counter = nullptr;
  float* shrunk = nullptr;  // [routes][parts][max_rank]
};

// Reads the tokens' adapter slots into shared memory, in the last warp, which has the fewest tokens to fetch. Before
// WaitForInputs() they may be garbage, and so are checked.
__device__ __forceinline__ void ReadAdapterSlots(const Product& p, int tokens, int (&slots)[kSkinnyTokens]) {
  const unsigned token = threadIdx.x - (kStreamThreads - kWarpSize);
  if (p.adapters.table == nullptr || token >= tokens) return;
  const int slot = __ldcg(p.adapters.token_slots + token);
  slots[token] = slot < p.adapters.slots ? slot : -1;
}

// One element of a shrunk vector: *to = scale * dot(a, x). There is nothing to do if `to` is null.
struct ShrinkTask {
  int token;
  int slot;  // The token's adapter slot, as it was read.
  const Bf16* a;
  uint32_t x;  // A shared address.
  float scale;
  float* to;
};

// The adapters of one stage. All finishers call each method.
template <typename Buffer, typename Stage>
class StageAdapters {
 public:
  __device__ StageAdapters(const Stage& stage, const Product& p, const ShrinkPlan& plan, const int* slots)
      : stage_(stage), p_(p), plan_(plan), slots_(slots) {}

  // Does what it can before the tokens come: finds each warp's first task, and asks L2 for this block's rows of A and
  // for the rows of B of its first round.
  __device__ __forceinline__ void Prepare(const StreamPlan& stream) const {
    if (plan_.shrinkers == 0) return;
    ForEachElement([&](unsigned element, bool first) {
      const ShrinkTask task = TaskOf(element);
      if (first) FirstTask() = task;
      if (task.a != nullptr) Prefetch(task.a, p_.in, Lane(), kWarpSize);
    });
    const auto prefetch = [&](const RouteRow& at) {
      return WithRowOfB(at, [](const LoraFactors& f, int /*part*/, int row) {
        PrefetchLine(static_cast<const Bf16*>(f.b) + int64_t{row} * f.rank);
        return 0.0F;
      });
    };
    SumOverRoutes(stage_, stream, 0, prefetch, nullptr);
  }

  __device__ __forceinline__ void Shrink() const {
    if (blockIdx.x >= plan_.shrinkers) return;
    __syncwarp();
    ForEachElement([&](unsigned element, bool first) {
      ShrinkTask task = FirstTask();
      if (!first || task.slot != slots_[task.token]) task = TaskOf(element);
      const float sum = task.a != nullptr ? Dot(task.a, task.x) : 0.0F;
      if (task.to != nullptr && Lane() == 0) *task.to = task.scale * sum;
    });
    SyncFinishers();
    if (threadIdx.x == kFinishers - 1)
      asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" ::"l"(plan_.counter), "r"(plan_.last_count) : "memory");
    __syncwarp();
  }

  // Finishes the stage. A thread waits for the other blocks' Shrink only once it has asked for its row of B.
  __device__ __forceinline__ void Finish(const StreamPlan& stream) const {
    bool awaited = plan_.shrinkers == 0;
    const auto await_shrinkers = [&] {
      if (!awaited) AwaitCount(plan_.counter, plan_.shrinkers);
      awaited = true;
    };
    FinishStage(stage_, p_, stream, [&](const RouteRow& at) {
      const float term = WithRowOfB(
          at, [&](const LoraFactors& f, int part, int row) { return Expand(f, at, part, row, await_shrinkers); });
      if (threadIdx.x == 0) await_shrinkers();  // While it would idle anyway.
      return term;
    });
    if (threadIdx.x != 0 || plan_.shrinkers == 0) return;
    await_shrinkers();
    atomicInc(plan_.counter, plan_.last_count);
  }

 private:
  __device__ static ShrinkTask& FirstTask() {
    __shared__ ShrinkTask tasks[kFinishWarps];
    return tasks[Warp()];
  }

  // Deals the elements of all shrunk vectors to warps, and says which is the warp's first.
  template <typename Visit>
  __device__ __forceinline__ void ForEachElement(Visit visit) const {
    if (blockIdx.x >= plan_.shrinkers) return;
    const unsigned first = blockIdx.x + Warp() * plan_.shrinkers;
#pragma unroll 1
    for (unsigned i = first; i < plan_.elements; i += kFinishWarps * plan_.shrinkers) visit(i, i == first);
  }

  // The vectors' first elements come first, so that adapters of less than the greatest LoRA rank are spread too.
  __device__ __forceinline__ ShrinkTask TaskOf(unsigned element) const {
    const unsigned vectors = p_.rows.count * p_.adapters.parts;
    const int row = element / vectors;
    const unsigned route = element % vectors / p_.adapters.parts;
    const int part = element % vectors % p_.adapters.parts;
    ShrinkTask task = {.token = static_cast<int>(route / p_.rows.per_token)};
    task.slot = slots_[task.token];
    if (task.slot < 0 || stage_.ExpertOf(route) < 0) return task;
    const LoraFactors f = FactorsOf(p_, task.slot, stage_.ExpertOf(route), part);
    if (row >= f.rank) return task;
    // The rows past a_rows give zeros, which fill the rest of the vector.
    if (row < f.a_rows) task.a = static_cast<const Bf16*>(f.a) + int64_t{row} * p_.in;
    task.x = SharedAddress(stage_.InputOf(route));
    task.to = plan_.shrunk + ShrunkOffset(p_.adapters, route, part) + (f.a_begin + row) % f.rank;
    task.scale = f.scale;
    return task;
  }

  // Returns visit(factors, part, row of B), or 0 if no adapter adds to that weight row.
  template <typename Visit>
  __device__ __forceinline__ float WithRowOfB(const RouteRow& at, Visit visit) const {
    if (plan_.shrinkers == 0 || slots_[at.token] < 0) return 0;
    int part = 0;
#pragma unroll
    for (int i = 1; i < kMaxLoraParts; ++i) part += i < p_.adapters.parts && at.row >= p_.adapters.part_begin[i];
    const LoraFactors f = FactorsOf(p_, slots_[at.token], at.expert, part);
    const int row = at.row - PartBegin(p_.adapters, part) - f.b_begin;
    return f.rank > 0 && row >= 0 && row < f.b_rows ? visit(f, part, row) : 0.0F;
  }

  // The dot product of a row of A with a token in shared memory. The whole warp must call.
  __device__ __forceinline__ float Dot(const Bf16* a, uint32_t x) const {
    constexpr int kInFlight = 8;
    const int chunks = p_.in / 8;
    float sums[2][4] = {};
#pragma unroll 1
    for (int base = Lane(); base - Lane() < chunks; base += kInFlight * kWarpSize) {
      uint4 weights[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int chunk = base + i * kWarpSize;
        if (chunk < chunks) weights[i] = __ldcg(reinterpret_cast<const uint4*>(a) + chunk);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int chunk = base + i * kWarpSize;
        const uint4 w = Buffer::Arranged(weights[i]);
        const uint4 inputs = chunk < chunks ? static_cast<const uint4*>(__cvta_shared_to_generic(x))[chunk] : uint4{};
        Mma(sums[0], {w.x, 0, w.y, 0}, inputs.x, inputs.y);
        Mma(sums[1], {w.z, 0, w.w, 0}, inputs.z, inputs.w);
      }
    }
    // Four lanes' weights were a row of Mma's a, and their inputs that column of its b. So the diagonal has the sum.
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) sum += SumOutput(i) == SumToken(i) ? sums[0][i] + sums[1][i] : 0.0F;
    return WarpSum(sum);
  }

  template <typename Await>
  __device__ __forceinline__ float Expand(const LoraFactors& f, const RouteRow& at, int part, int row,
                                          Await await_shrinkers) const {
    constexpr int kInFlight = 2;
    const auto* b = reinterpret_cast<const uint4*>(static_cast<const Bf16*>(f.b) + int64_t{row} * f.rank);
    const auto* shrunk = reinterpret_cast<const float4*>(plan_.shrunk + ShrunkOffset(p_.adapters, at.route, part));
    const float bias = f.bias != nullptr ? f.bias[row] : 0.0F;
    float sum = 0;
#pragma unroll 1
    for (int base = 0; base < f.rank / 8; base += kInFlight) {
      uint4 weights[kInFlight] = {};
      float4 values[2 * kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i < f.rank / 8) weights[i] = b[base + i];
      }
      await_shrinkers();
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i >= f.rank / 8) continue;
        values[2 * i] = shrunk[2 * (base + i)];
        values[2 * i + 1] = shrunk[2 * (base + i) + 1];
      }
#pragma unroll
      for (int i = 0; i < 2 * kInFlight; ++i) {
        const uint32_t low = i % 2 == 0 ? weights[i / 2].x : weights[i / 2].z;
        const uint32_t high = i % 2 == 0 ? weights[i / 2].y : weights[i / 2].w;
        sum += LowHalf(low) * values[i].x + HighHalf(low) * values[i].y + LowHalf(high) * values[i].z +
               HighHalf(high) * values[i].w;
      }
    }
    return sum + at.bias_factor * bias;
  }

  const Stage& stage_;
  const Product& p_;
  const ShrinkPlan& plan_;
  const int* slots_;
};

}  // namespace moiety::cuda::MOIETY_TIER

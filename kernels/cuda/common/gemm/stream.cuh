// The core of the matrix-vector kernels. With up to 8 tokens a product takes as long as reading its weights once, so
// these kernels are built to keep memory busy.
//
// A multiprocessor runs one block, which keeps all the tokens in shared memory. A weight is cut into "strips" of 16
// rows, which are dealt in turn to the blocks, and a strip into spans of inputs. A block's warps have two roles:
// - Streamers are dealt the spans of the block's strips. Each copies its spans through its own ring of buffers in
//   shared memory, multiplies them, and leaves a partial sum for each strip.
// - Finishers, the first four warps, do all that would make a streamer wait: they compute biases and adapters' terms,
//   add up the partial sums, and store the outputs (stream_outputs.cuh).
// The two meet once a "round", which is as many strips as give each finishing thread one output.
//
// A kernel describes its product by a "stage", which has:
// - share(), the block's part of the product;
// - Weights(strip, span), a Span, and Inputs(span), the shared address of that span of token Buffer::LaneToken();
// - StoreOf(output), a function that takes the output's value. All finishers call both;
// - ForEachRoute(output, lane, visit), for the routes that add to an output. kRouteLanes threads share them.
#pragma once

#include <algorithm>

#include "kernels/cuda/common/cache_hints.cuh"
#include "kernels/cuda/common/gemm/span_buffer.cuh"

namespace moiety::cuda::MOIETY_TIER {

inline constexpr int kFinishers = kSkinnyOutputs * kSkinnyTokens;
inline constexpr int kFinishWarps = kFinishers / kWarpSize;
inline constexpr int kStreamers = 12;
inline constexpr int kStreamThreads = kFinishers + kStreamers * kWarpSize;
inline constexpr int kMostStreamDepth = 4;
inline constexpr int kMostBuffers = kStreamers * kMostStreamDepth;

// The dynamic shared memory that a block may have, beside the kernels' own variables.
inline constexpr int kMostStreamBytes = kMostSharedBytes - 2560;

// How a block divides its work, and its dynamic shared memory: the partial sums, the tokens, and then the buffers.
struct StreamPlan {
  static constexpr int kSumsBytes = (kStreamers + 1) * kFinishers * sizeof(float);

  // With as many buffers as fit in `room`, up to `most`.
  StreamPlan(int tokens, int64_t token_bytes, int buffer_bytes, int64_t most, int room)
      : tokens(tokens), round_strips(kSkinnyTokens / tokens) {
    const int64_t taken = RoundUp(kSumsBytes + token_bytes, 128);
    if (taken >= room) return;
    buffers_offset = static_cast<int>(taken);
    buffers = static_cast<int>(std::min<int64_t>({(room - taken) / buffer_bytes, most, kMostBuffers}));
    bytes = buffers_offset + buffers * buffer_bytes;
  }

  __device__ static char* memory() {
    extern __shared__ __align__(128) char stream_memory[];
    return stream_memory;
  }
  // [kFinishers], by strip of the round, token and row. Part kStreamers has the biases and adapters' terms.
  __device__ static float* Sums(int part) { return reinterpret_cast<float*>(memory()) + part * kFinishers; }
  __device__ static char* token_rows() { return memory() + kSumsBytes; }

  int tokens;
  int round_strips;
  int buffers = 0;  // They are dealt in turn to the streamers, each of which needs one.
  int buffers_offset = 0;
  int bytes = 0;
  int pace = 0;  // The clock cycles from one buffer's first copy to the next one's.
};

// The plan for a block that fills its rings many times. Each streamer gets `depth` buffers, or as many as fit. All get
// the same number, since any with fewer would fall behind and then run alone. It has no buffers if too few fit to keep
// memory busy.
inline StreamPlan PlanLongStream(int tokens, int64_t token_bytes, int buffer_bytes, int depth) {
  constexpr int kFewestBytesInFlight = kHopper ? 48 << 10 : 0;
  const auto within = [&](int most) { return StreamPlan(tokens, token_bytes, buffer_bytes, most, kMostStreamBytes); };
  const int buffers = within(depth * kStreamers).buffers / kStreamers * kStreamers;
  return within(buffers * buffer_bytes >= kFewestBytesInFlight ? buffers : 0);
}

__device__ __forceinline__ char* TokenRow(const SpanLayout& layout, int row) {
  return StreamPlan::token_rows() + row * layout.token_pitch;
}

// A block's part of a product. Its own strips are numbered from 0.
struct Share {
  // The number of one of them among all strips.
  __device__ static int Strip(int own) { return blockIdx.x + own * gridDim.x; }
  __device__ bool Has(int own) const { return Strip(own) < strips; }

  int strips;  // Of all blocks.
  int spans;   // Of each strip.
};

// The block's barrier, for code in which the two roles have parted.
__device__ __forceinline__ void SyncRoles() { asm volatile("barrier.sync 0;" ::: "memory"); }
__device__ __forceinline__ void SyncFinishers() { asm volatile("barrier.sync 1, %0;" ::"n"(kFinishers) : "memory"); }

// This warp's number among the streamers, which is negative for a finisher. The shuffle tells the compiler that it is
// the same in all lanes, so that what follows from it stays in the warp's uniform registers.
__device__ __forceinline__ int StreamerNumber() { return FromLane(0, Warp()) - kFinishWarps; }

// Goes through one streamer's spans of a stage. It has none if a strip has too few to go round.
struct SpanCursor {
  static constexpr int kPastAll = 1 << 20;

  SpanCursor() = default;
  __device__ SpanCursor(const Share& share, int streamer)
      : strip(streamer < share.spans ? 0 : kPastAll), span(streamer) {}

  __device__ __forceinline__ void Advance(const Share& share) {
    const int length = max(share.spans, kStreamers);
    span += kStreamers;
    strip += span >= length ? 1 : 0;
    span -= span >= length ? length : 0;
  }

  int strip;  // Among the block's own.
  int span;
};

// One streaming warp's ring of buffers.
template <typename Buffer>
class StreamRing {
 public:
  // Every warp makes one, but only streamers use it.
  __device__ __forceinline__ explicit StreamRing(const StreamPlan& plan)
      : plan_(plan), streamer_(StreamerNumber()), depth_((plan.buffers + kStreamers - 1U - streamer_) / kStreamers) {
    // CopyOnce can be miscompiled if its address is in a uniform register.
    const int own = Buffer::kInBulk ? streamer_ : Warp() - kFinishWarps;
    first_ = SharedAddress(plan.memory()) + plan.buffers_offset + own * Buffer::kBytes;
    if constexpr (Buffer::kInBulk) {
      if (!streams()) return;
      if (Lane() < depth_) BufferAt(Lane()).barrier().Init(1);
      FenceAsyncProxy();
      __syncwarp();
    }
  }

  __device__ bool streams() const { return streamer_ >= 0; }

  // Starts to copy the first spans.
  template <typename Stage>
  __device__ __forceinline__ void Fill(const Stage& stage) {
    ahead_ = SpanCursor(stage.share(), streamer_);
    const auto now = [] { return static_cast<unsigned>(clock()); };
    const unsigned start = now();
#pragma unroll 1
    for (int place = 0; place < depth_; ++place) {
      while (now() - start < (streamer_ + place * kStreamers) * plan_.pace) __nanosleep(40);
      __syncwarp();
      Refill(stage, BufferAt(place));
    }
  }

  // Multiplies this warp's spans, while the finishers are in FinishStage.
  template <typename Stage>
  __device__ __forceinline__ void Multiply(const Stage& stage) {
    const Share& share = stage.share();
    SpanCursor at(share, streamer_);
#pragma unroll 1
    for (int first = 0; share.Has(first); first += plan_.round_strips) {
      if (first > 0) SyncRoles();  // The finishers have read the last round's sums.
#pragma unroll 1
      while (at.strip < first + plan_.round_strips && share.Has(at.strip)) {
        const int strip = at.strip;
        // Warps take a strip's first spans in some order, which so numbers their partial sums.
        float* partial = plan_.Sums(at.span) + (strip - first) * plan_.tokens * kSkinnyOutputs;
        float sums[4] = {};
#pragma unroll 1
        do {
          const uint32_t inputs = stage.Inputs(at.span);
          const Buffer buffer = AwaitOldest();
          buffer.Multiply(inputs, sums);
          Refill(stage, buffer);
          at.Advance(share);
        } while (at.strip == strip);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (SumToken(i) < plan_.tokens) partial[SumToken(i) * kSkinnyOutputs + SumOutput(i)] = sums[i];
        }
      }
      SyncRoles();
    }
  }

 private:
  __device__ Buffer BufferAt(int place) const { return {first_ + place * kStreamers * Buffer::kBytes}; }

  template <typename Stage>
  __device__ __forceinline__ void Refill(const Stage& stage, const Buffer& buffer) {
    if (stage.share().Has(ahead_.strip)) {
      buffer.Copy(stage.Weights(Share::Strip(ahead_.strip), ahead_.span));
      ahead_.Advance(stage.share());
    }
    if constexpr (!Buffer::kInBulk) CommitCopies();
  }

  __device__ __forceinline__ Buffer AwaitOldest() {
    const Buffer buffer = BufferAt(place_);
    if constexpr (Buffer::kInBulk) {
      buffer.barrier().Wait(parity_);
    } else if (depth_ > 2) {
      static_assert(kMostStreamDepth == 4);
      depth_ == 4 ? WaitForCopies<3>() : WaitForCopies<2>();
    } else {
      depth_ == 2 ? WaitForCopies<1>() : WaitForCopies<0>();
    }
    __syncwarp();
    const bool wraps = ++place_ == depth_;
    place_ = wraps ? 0 : place_;
    parity_ ^= wraps ? 1 : 0;
    return buffer;
  }

  const StreamPlan& plan_;
  int streamer_;
  int depth_;
  uint32_t first_;
  SpanCursor ahead_;  // The next span to copy.
  int place_ = 0;
  uint32_t parity_ = 0;
};

// Copies the first `count` rows of p.x into the block's token rows, with zeros up to a whole span. The first kThreads
// threads call.
template <typename Buffer, int kThreads = kStreamThreads>
__device__ __forceinline__ void FetchTokens(const Product& p, const SpanLayout& layout, int count) {
  constexpr int kInFlight = 4;
  const int chunks = count * layout.token_chunks.value;
#pragma unroll 1
  for (int base = threadIdx.x; base < chunks; base += kInFlight * kThreads) {
    uint4 values[kInFlight] = {};
    int places[kInFlight] = {};
#pragma unroll
    for (int i = 0, chunk = base; i < kInFlight && i * kThreads < chunks; ++i, chunk += kThreads) {
      const int row = layout.token_chunks.Quotient(chunk);
      const int input = 8 * (chunk - row * layout.token_chunks.value);
      places[i] = row * layout.token_pitch + input * static_cast<int>(sizeof(Bf16));
      if (chunk < chunks && input < p.in)
        values[i] = __ldcg(reinterpret_cast<const uint4*>(p.x + (row * static_cast<unsigned>(p.x_stride) + input)));
    }
#pragma unroll
    for (int i = 0, chunk = base; i < kInFlight; ++i, chunk += kThreads) {
      if (chunk < chunks) *reinterpret_cast<uint4*>(StreamPlan::token_rows() + places[i]) = Buffer::Arranged(values[i]);
    }
  }
}

}  // namespace moiety::cuda::MOIETY_TIER

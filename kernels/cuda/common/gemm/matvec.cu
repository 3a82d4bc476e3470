// Matvec: a dense product of up to 8 tokens, in any weight format, with its adapters and the norm before it. stream.cuh
// describes how it works.
#include "kernels/cuda/common/gemm/matvec.h"

#include "kernels/cuda/common/gemm/fused_norm.cuh"
#include "kernels/cuda/common/gemm/matvec_block.cuh"
#include "kernels/cuda/common/ops.h"

namespace moiety::cuda::MOIETY_TIER {
namespace {

static_assert(kMatvecRows == kSkinnyTokens);

// A block's shared memory decides what runs beside it, and so what loads early.
// - It takes more than half of a multiprocessor's, since a second block there would hold up the whole grid.
// - It leaves room for a block of attention, whose kernel for a single token needs less.
constexpr int kLeastBytes = kHopper ? 114 << 10 : 0;
constexpr int kUsualBytes = std::min(124 << 10, kMostStreamBytes);
constexpr int kSingleTokenBytes = std::min(144 << 10, kMostStreamBytes);
// If the tokens leave a short product fewer buffers than this, it gives up leaving room.
constexpr int kFewestBuffers = 18;
constexpr int kMostSpansOfShortProduct = 2 * kMostBuffers;
// A short product that starts early asks for its weights at this share of the memory's peak rate. The kernel before is
// then still running, and a burst of requests makes each of its loads, of instructions too, several times as slow.
constexpr double kShareOfPeakRate = 0.85;
// A norm's kernel leaves less time, and has few loads to slow.
constexpr double kShareOfPeakRateAfterNorm = 1.2;

template <typename Buffer>
class DenseStage {
 public:
  static constexpr int kRouteLanes = 1;

  __device__ explicit DenseStage(const MatvecPlan& plan)
      : p_(plan.product),
        layout_(plan.layout),
        share_{(p_.out + kSkinnyOutputs - 1) / kSkinnyOutputs, layout_.spans.value},
        inputs_(SharedAddress(InputOf(min(Buffer::LaneToken(), plan.stream.tokens - 1)))) {}

  __device__ const Share& share() const { return share_; }
  __device__ Span Weights(int strip, int span) const {
    const int first = strip * kSkinnyOutputs;
    return SpanOf<Buffer>(p_, layout_, first, first + 8, p_.out - first, span);
  }
  __device__ uint32_t Inputs(int span) const { return inputs_ + span * Buffer::kTokenBytes; }
  __device__ int ExpertOf(int /*route*/) const { return 0; }
  __device__ char* InputOf(int route) const { return TokenRow(layout_, route); }

  template <typename Visit>
  __device__ __forceinline__ void ForEachRoute(const Output& output, int /*lane*/, Visit visit) const {
    const int row = output.strip * kSkinnyOutputs + output.row;
    if (row < p_.out) visit(RouteRow{output.token, output.token, 0, row, 1});
  }
  __device__ auto StoreOf(const Output& output) const { return PlainStore(p_, output); }

 private:
  const Product& p_;
  const SpanLayout& layout_;
  Share share_;
  uint32_t inputs_;
};

// Stores the norm's results, once `readers` says that all other blocks have read its inputs. All finishers of the
// grid's last block call, since that has the fewest strips.
__device__ __forceinline__ void StoreNormLast(const FusedNorm& norm, uint32_t* readers, int pitch) {
  if (threadIdx.x == 0) {
    AwaitCount(readers, gridDim.x - 1);
    *readers = 0;
  }
  __syncwarp();
  SyncFinishers();
#pragma unroll 1
  for (int row = 0; row < norm.rows; ++row)
    StoreNorm(norm, row, StreamPlan::token_rows() + row * pitch, threadIdx.x, kFinishers);
}

// It leaves the registers for a block of attention.
template <typename Buffer>
__global__ void __maxnreg__(48) MatvecKernel(const __grid_constant__ MatvecPlan plan,
                                             const __grid_constant__ FusedNorm norm, uint32_t* norm_readers) {
  __shared__ int adapter_slots[kSkinnyTokens];
  LaunchDependents();
  const Product& p = plan.product;
  const int tokens = plan.stream.tokens;
  const bool adapted = plan.shrink.shrinkers > 0;
  const bool norms = Buffer::kBits != 4 && norm.rows > 0;
  const bool last = blockIdx.x + 1 == gridDim.x;
  const DenseStage<Buffer> stage(plan);
  StreamRing<Buffer> ring(plan.stream);
  const auto read_slots = [&] { ReadAdapterSlots(p, tokens, adapter_slots); };
  read_slots();
  if (adapted) __syncthreads();

  const auto fetch_inputs = [&] {
    if (adapted) __syncthreads();
    if (norms) {
      // The norm leaves out the zeros that follow a row.
      const int chunk = p.in / 8 + threadIdx.x % 16;
      if (threadIdx.x / 16 < tokens && chunk < plan.layout.token_chunks.value)
        reinterpret_cast<uint4*>(stage.InputOf(threadIdx.x / 16))[chunk] = {};
      NormIntoShared(norm, StreamPlan::token_rows(), plan.layout.token_pitch, read_slots);
    } else {
      WaitForInputs();
      read_slots();
      FetchTokens<Buffer>(p, plan.layout, tokens);
    }
    __syncthreads();
    if (norms && !last && threadIdx.x == 0) atomicAdd(norm_readers, 1);
  };
  RunStage(plan, stage, ring, adapter_slots, fetch_inputs, [&] {
    if (norms && last) StoreNormLast(norm, norm_readers, plan.layout.token_pitch);
  });
}

// `spans` are those of one block.
StreamPlan PlanDense(const Product& p, const SpanLayout& layout, int buffer_bytes, int64_t spans) {
  const int tokens = p.rows.count;
  const int64_t token_bytes = int64_t{tokens} * layout.token_pitch;
  const auto within = [&](int room, int64_t most) {
    return StreamPlan(tokens, token_bytes, buffer_bytes, std::min(most, spans), room);
  };
  if (spans > kMostSpansOfShortProduct) {
    const int depth = std::max(within(kUsualBytes, spans).buffers / kStreamers, 2);
    const StreamPlan plan = PlanLongStream(tokens, token_bytes, buffer_bytes, depth);
    // With one buffer a streamer, and a barrier after every strip, the tiled kernel is faster.
    return plan.buffers == kStreamers && plan.round_strips == 1 ? within(0, 0) : plan;
  }
  const StreamPlan usual = within(tokens == 1 ? kSingleTokenBytes : kUsualBytes, spans);
  return usual.buffers >= kFewestBuffers ? usual : within(kMostStreamBytes, 2 * kStreamers);
}

}  // namespace

MatvecGpu::MatvecGpu(Context& context, int sharers) {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    context.Check(cudaDeviceGetAttribute(&value, attribute, context.gpu()), "asking for the GPU's attributes");
    return value;
  };
  alone = sharers <= 1 && ask(cudaDevAttrMpsEnabled) == 0;
  // Memory moves a bus's width twice in each of its cycles. Every Hopper GPU has more than the least rate.
  constexpr double kLeastBytesPerCycle = 1000;
  const double kilobytes_per_second = 2.0 * ask(cudaDevAttrMemoryClockRate) * ask(cudaDevAttrGlobalMemoryBusWidth) / 8;
  bytes_per_cycle = std::max(kilobytes_per_second / std::max(ask(cudaDevAttrClockRate), 1), kLeastBytesPerCycle);
}

bool Matvec(Context& context, const MatvecGpu& gpu, const Product& p, const NormArgs* norm) {
  return WithBuffer(p, [&]<typename Buffer>(Buffer buffer) {
    const int blocks = std::min<int>(CeilDiv(p.out, kSkinnyOutputs), context.multiprocessors());
    const SpanLayout layout(buffer, p);
    const int64_t spans = CeilDiv(CeilDiv(p.out, kSkinnyOutputs), blocks) * std::max(layout.spans.value, kStreamers);
    StreamPlan stream = PlanDense(p, layout, Buffer::kBytes, spans);
    if (stream.buffers < kStreamers) return false;
    // Tokens for 4-bit weights are in another order than the norm's results.
    const FusedNorm fused(Buffer::kBits != 4 ? norm : nullptr, kStreamThreads / kWarpSize);
    const bool norm_apart = norm != nullptr && fused.rows == 0;
    if (norm_apart) Norm(context, *norm);
    // A product with a fused norm follows the experts. It starts only as they end, unless it is small.
    const bool starts_early = fused.rows == 0 || stream.buffers == spans;
    if (kHopper && starts_early && spans <= kMostSpansOfShortProduct) {
      const double share = norm_apart ? kShareOfPeakRateAfterNorm : kShareOfPeakRate;
      stream.pace = static_cast<int>(blocks * Buffer::kBytes / (share * gpu.bytes_per_cycle));
    }
    Scratch scratch(context);
    Launch(context, "matvec", MatvecKernel<Buffer>,
           {Blocks(blocks), kStreamThreads, std::max(stream.bytes, kLeastBytes)},
           {p, layout, stream, ShrinkPlan(context, scratch, p, blocks, gpu.alone)}, fused,
           reinterpret_cast<uint32_t*>(context.counters() + 1));
    return true;
  });
}

}  // namespace moiety::cuda::MOIETY_TIER

// Latent attention on decompressed keys and values; see attention/decompress.cuh.
//
// The latents of each span's whole context are first gathered from their pages into one matrix. Then, for as many heads
// at a time as there is memory for, one product with kv_b makes the keys and values, and the kernel of prefill.cuh
// attends.
#include "kernels/cuda/common/attention/decompress.cuh"

#include "kernels/cuda/sm90/prefill.cuh"
#include "kernels/cuda/sm90/tensor_map.h"
#include "kernels/decompression_bytes.h"

namespace moiety::cuda::sm90 {
namespace {

using namespace prefill;

constexpr int kRopeWidth = kFastLatentWidth - kFastLatentValueWidth;
constexpr int kFewestRows = 256;
constexpr int kGatherThreads = 384;
// A tile's last step may begin so many pages before its sequence. They are zeros, since a neighbour's might be NaN.
constexpr int kLeadingPages = 7;
constexpr int64_t kRoomForProduct = 64 << 20;  // Of the scratch memory, for the workspace of the product with kv_b.

// The rows that a span's context takes in the gathered matrix.
__host__ __device__ int GatheredRows(const PrefillSpan& span) {
  return (kLeadingPages + (span.first_position + span.rows + kPageSize - 1) / kPageSize) * kPageSize;
}

int64_t GatheredRows(const AttentionBatch& batch) {
  int64_t rows = 0;
  for (const PrefillSpan& span : batch.spans) rows += GatheredRows(span);
  return rows;
}

struct Gathered {
  View latents;
  int32_t* slots;   // Each row's adapter slot.
  int32_t* starts;  // By a span's first row in the step: the row of `latents` that has its position 0.
};

// A block copies one page of span blockIdx.y. The next kernel reads the adapter slots before its wait.
__global__ void __launch_bounds__(kGatherThreads)
    GatherKernel(AttentionRows rows, View cache, const int32_t* row_slots, Gathered to) {
  constexpr int kRowChunks = kFastLatentWidth / kChunk;
  WaitForInputs();
  const PrefillSpan span = rows.spans[blockIdx.y];
  if (blockIdx.x * kPageSize >= GatheredRows(span)) return;
  int before = 0;
  for (int other = threadIdx.x % kWarpSize; other < blockIdx.y; other += kWarpSize)
    before += GatheredRows(rows.spans[other]);
  const int first = WarpSum(before) + blockIdx.x * kPageSize;
  const int page = static_cast<int>(blockIdx.x) - kLeadingPages;
  if (page == 0 && threadIdx.x == 0) to.starts[span.first_row] = first;
  const int tokens = page < 0 ? 0 : span.first_position + span.rows - page * kPageSize;
  if (threadIdx.x < kPageSize && row_slots != nullptr) to.slots[first + threadIdx.x] = row_slots[span.first_row];
  const int64_t id = page < 0 ? 0 : rows.PagesOf(rows.sequences[span.first_row])[page];
  const uint4* from = static_cast<const uint4*>(cache.data) + id * kPageSize * kRowChunks;
  uint4* out = static_cast<uint4*>(to.latents.data) + int64_t{first} * kRowChunks;
  for (int i = threadIdx.x; i < kPageSize * kRowChunks; i += kGatherThreads)
    out[i] = i / kRowChunks < tokens ? from[i] : uint4{};
  FinishBeforeDependents();
}

// A step's keys in shared memory: [panels][kRows][64 columns]. The last panel is the RoPE key, which all heads share.
template <int kRows>
struct PanelTile {
  static constexpr int kGroupBytes = kGroupRows * kTileRowBytes;
  static constexpr int kPanelBytes = kRows * kTileRowBytes;
  uint32_t address;

  static constexpr int Columns(int step) { return step / 4 * kPanelBytes + step % 4 * 32; }
};

// `heads` heads, whose first is at the start of `queries` and of `out`.
template <int kNopeWidth, int kValueWidth>
struct DecompressedSource {
  using Shape = PrefillShape<kNopeWidth + kRopeWidth, kValueWidth>;
  using Keys = PanelTile<Shape::kStepTokens>;
  static constexpr int kHeadWidth = kNopeWidth + kValueWidth;
  static_assert(Shape::kStepPages <= kLeadingPages + 1);

  CUtensorMap keys;
  CUtensorMap values;
  CUtensorMap latents;
  AttentionRows rows;
  const int32_t* starts;
  View queries;
  View out;
  int heads;
  float score_scale;

  __host__ __device__ int kv_heads() const { return heads; }
  __host__ __device__ int group() const { return 1; }
  __device__ int window() const { return 0; }
  __device__ float scale() const { return score_scale; }
  __device__ float Sink(int /*head*/) const { return -INFINITY; }
  __device__ const Bf16* Query(int row, int head) const {
    return static_cast<const Bf16*>(queries.data) + row * queries.stride + head * Shape::kKeyWidth;
  }
  __device__ Bf16* Output(int row, int head) const {
    return static_cast<Bf16*>(out.data) + row * out.stride + head * kValueWidth;
  }
  __device__ int arrivals() const { return 1; }

  // One thread loads the keys, and one of another warp the values.
  __device__ __forceinline__ void LoadSteps(const Work& work, Memory<Shape>& memory, RingPosition<Shape>& at) const {
    if (threadIdx.x != 0 && threadIdx.x != kWarpSize) return;
    const int start = starts[work.tile.span.first_row];
    const int column = work.kv_head * kHeadWidth;
#pragma unroll 1
    for (int end = (work.LastPage() + 1) * kPageSize; end > 0; end -= Shape::kStepTokens, at.Advance()) {
      const int row = start + end - Shape::kStepTokens;
      Handover& stage = (threadIdx.x == 0 ? memory.key_stages : memory.value_stages)[at.stage];
      stage.empty.Wait(at.parity ^ 1);
      if (threadIdx.x == 0) {
        stage.full.ArriveExpecting(sizeof(memory.keys[0]));
        uint32_t to = memory.Keys(at.stage);
#pragma unroll
        for (int first = 0; first < kNopeWidth; first += kTileInputs, to += Keys::kPanelBytes)
          CopyTensor(to, keys, column + first, row, stage.full);
        CopyTensor(to, latents, kFastLatentValueWidth, row, stage.full);
      } else {
        stage.full.ArriveExpecting(sizeof(memory.values[0]));
        CopyTensor(memory.Values(at.stage).address, values,
                   {0, 0, (column + kNopeWidth) / kTileInputs, row / kGroupRows}, stage.full);
      }
    }
  }
};

// A box is one panel of a step.
bool DescribePanels(Context& context, const View& matrix, cuuint32_t step_tokens, CUtensorMap& map) {
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t strides[] = {matrix.stride * sizeof(Bf16)};
  const cuuint32_t box[] = {kTileInputs, step_tokens};
  return EncodeTensorMap(context, {matrix.data, false, sizes, strides, box}, map);
}

// `decompressed` has the keys and values of the heads from `first_head` on.
template <int kNopeWidth, int kValueWidth>
void AttendHeads(Context& context, const AttentionRows& rows, const LatentAttentionArgs& args, const Gathered& gathered,
                 const View& decompressed, int first_head) {
  using Source = DecompressedSource<kNopeWidth, kValueWidth>;
  constexpr int kKeyWidth = Source::Shape::kKeyWidth;
  constexpr int kStepTokens = Source::Shape::kStepTokens;
  const int heads = static_cast<int>(decompressed.cols / Source::kHeadWidth);
  Source source = {.rows = rows,
                   .starts = gathered.starts,
                   .queries = args.q.Cols(first_head * kKeyWidth, heads * kKeyWidth),
                   .out = args.out.Cols(first_head * kValueWidth, heads * kValueWidth),
                   .heads = heads,
                   .score_scale = args.scale};
  // The values' axes: a panel's columns, a group's rows, panels, groups. A box is a step's GroupedTile.
  const cuuint64_t row_bytes = decompressed.stride * sizeof(Bf16);
  const cuuint64_t sizes[] = {kTileInputs, kGroupRows, static_cast<cuuint64_t>(decompressed.cols / kTileInputs),
                              static_cast<cuuint64_t>(decompressed.rows / kGroupRows)};
  const cuuint64_t strides[] = {row_bytes, kTileRowBytes, kGroupRows * row_bytes};
  const cuuint32_t box[] = {kTileInputs, kGroupRows, kValueWidth / kTileInputs, kStepTokens / kGroupRows};
  if (EncodeTensorMap(context, {decompressed.data, false, sizes, strides, box}, source.values) &&
      DescribePanels(context, decompressed, kStepTokens, source.keys) &&
      DescribePanels(context, gathered.latents, kStepTokens, source.latents)) {
    LaunchPrefill(context, source);
  }
}

// The sizes of DeepSeek and of GLM have kernels.
auto KernelFor(const LatentAttentionArgs& args) -> decltype(&AttendHeads<128, 128>) {
  if (args.cache.cols != kFastLatentWidth || args.kv_b.in() != kFastLatentValueWidth) return nullptr;
  if (args.nope_dim == 128 && args.value_dim == 128) return AttendHeads<128, 128>;
  if (args.nope_dim == 192 && args.value_dim == 256) return AttendHeads<192, 256>;
  return nullptr;
}

}  // namespace

int PlanDecompression(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args) {
  const AttentionRows rows(batch);
  const bool aligned = HasWholeChunks(args.q) && HasWholeChunks(args.cache) && HasWholeChunks(args.out);
  if (context.deterministic() || args.selection || KernelFor(args) == nullptr || !aligned ||
      rows.rows - rows.decode_rows < kFewestRows) {
    return 0;
  }
  // Taking all the room, however short the contexts, lets the engine's largest step find out how much it needs.
  const int64_t query_bytes = int64_t{rows.rows} * args.heads * kFastLatentWidth * int64_t{sizeof(Bf16)};
  const int64_t room = std::max(query_bytes, kLeastDecompressionBytes);
  Scratch(context).Take<char>(room);

  // The multiplications for one head. On the compressed cache, kv_b is applied to each query instead of each token.
  const int head_width = args.nope_dim + args.value_dim;
  const int64_t gathered = GatheredRows(batch);
  int64_t pairs = 0;
  for (const PrefillSpan& span : batch.spans) pairs += int64_t{span.rows} * (span.first_position + span.rows / 2);
  const int64_t saved = pairs * (2 * kFastLatentValueWidth - head_width);
  if (saved <= (gathered - (rows.rows - rows.decode_rows)) * head_width * kFastLatentValueWidth) return 0;

  // A gathered row has its latent, and the product may make a copy of that and shrink it for an adapter.
  const int64_t row_bytes = (2 * kFastLatentWidth + args.lora.max_rank) * sizeof(Bf16);
  const int64_t heads = ((room - kRoomForProduct) / gathered - row_bytes) / (head_width * int64_t{sizeof(Bf16)});
  if (heads >= args.heads) return args.heads;
  // An even number of heads ends with a block of FP8 scales. Too few would leave most of the GPU idle.
  const int64_t most = heads / 2 * 2;
  if (most * CountSpanTiles(rows, 1, kQueries) < context.multiprocessors() / 2) return 0;
  return static_cast<int>(RoundUp(CeilDiv(args.heads, CeilDiv(args.heads, most)), 2));
}

void AttendDecompressed(Context& context, const AttentionBatch& batch, const LatentAttentionArgs& args,
                        const LinearCall& linear, int heads_at_a_time) {
  const AttentionRows rows(batch);
  const int64_t count = GatheredRows(batch);
  const int64_t head_width = args.nope_dim + args.value_dim;
  Scratch scratch(context);
  const Gathered gathered = {
      View::Dense(scratch.Take<Bf16>(count * kFastLatentWidth), DType::kBF16, count, kFastLatentWidth),
      scratch.Take<int32_t>(count), scratch.Take<int32_t>(rows.rows)};
  Bf16* const keys_and_values = scratch.Take<Bf16>(count * heads_at_a_time * head_width);
  int longest = 0;
  for (const PrefillSpan& span : batch.spans) longest = std::max(longest, GatheredRows(span));
  Launch(context, "gather_latents", GatherKernel,
         {{Blocks(longest, kPageSize), Blocks(rows.span_count)}, kGatherThreads}, rows, args.cache,
         args.lora ? args.lora.row_slots : nullptr, gathered);

  for (int first_head = 0; first_head < args.heads; first_head += heads_at_a_time) {
    const int64_t width = std::min(heads_at_a_time, args.heads - first_head) * head_width;
    const View decompressed = View::Dense(keys_and_values, DType::kBF16, count, width);
    LoraArgs lora = args.lora;
    lora.row_slots = gathered.slots;
    for (int32_t& begin : lora.part_begin) begin -= first_head * head_width;
    linear({.x = gathered.latents.Cols(0, kFastLatentValueWidth),
            .weight = args.kv_b.Rows(first_head * head_width, width),
            .lora = lora,
            .out = decompressed});
    KernelFor(args)(context, rows, args, gathered, decompressed, first_head);
  }
}

}  // namespace moiety::cuda::sm90

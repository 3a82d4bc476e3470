#include "lora/layout.h"

#include <algorithm>
#include <array>

namespace moiety {
namespace {

int64_t Padded(int64_t rank) { return RoundUp(rank, kLoraRankAlignment); }

// Under mix placement the shared MLP is sliced into logical experts. Returns its factors for one slice.
Pair SliceOf(const LoraTarget& target, const MatrixShard& part, Pair pair, int slice) {
  if (target.base.precedes_activation()) {
    const Range outputs = {slice * part.out, part.out};
    pair.b = pair.b.Rows(outputs);
    if (pair.bias) pair.bias = pair.bias.Cols(outputs);
  } else {
    pair.a = pair.a.Cols({slice * part.in, part.in});
    if (slice > 0) pair.bias = {};  // The slices' outputs are summed, so only the first adds the bias.
  }
  return pair;
}

std::vector<LoraFactors> ByGroup(LoraFactors whole, int groups, DType dtype) {
  whole.b_rows /= groups;
  std::vector<LoraFactors> records(groups, whole);
  const int64_t bytes = int64_t{whole.b_rows} * whole.rank * SizeOf(dtype);
  for (int group = 0; group < groups; ++group) {
    records[group].b = reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(whole.b) + group * bytes);
  }
  return records;
}

}  // namespace

// Takes this rank's shards of factors, and gives them consecutive addresses.
class TargetLayout::Cutter {
 public:
  // If `blocks` is null, it only counts bytes.
  Cutter(const TargetLayout& layout, uintptr_t address, std::vector<Block>* blocks)
      : target_(layout.target_),
        sharding_(layout.sharding_),
        common_(layout.common_),
        sharded_(sharding_.Reduces(target_)),
        next_(address),
        blocks_(blocks) {}

  uintptr_t next() const { return next_; }
  const Stored& stored() const { return stored_; }

  void PutA(const MatrixShard& part, const Pair& pair, LoraFactors& record) {
    if (target_.base.axis == ShardAxis::kEmbedding) {
      record.a = Put(pair.a.Cols(part.cols).Transposed(), Padded(pair.rank()));
      record.a_rows = static_cast<int32_t>(Padded(pair.rank()));
      return;
    }
    const Range rows = sharded_ && !partial() ? sharding_.topology.ShareUnevenly(pair.rank()) : Range{0, pair.rank()};
    record.a = Put(pair.a.Rows(rows).Cols(part.cols), part.cols.size);
    record.a_begin = static_cast<int32_t>(rows.begin);
    record.a_rows = static_cast<int32_t>(rows.size);
  }

  void PutB(const MatrixShard& part, const Pair& pair, LoraFactors& record) {
    if (!part.bands.empty()) return PutBandsOfB(part, pair, record);
    const Range rows = sharded_ && partial() ? sharding_.topology.ShareUnevenly(part.out) : part.rows;
    record.b = Put(pair.b.Rows(rows), Padded(pair.rank()));
    record.b_begin = static_cast<int32_t>(rows.begin - part.rows.begin);
    record.b_rows = static_cast<int32_t>(rows.size);
    // If every rank computes partial sums of all the outputs, only the first adds the bias.
    if (pair.bias && (sharded_ || !partial() || sharding_.topology.tp_rank() == 0)) {
      record.bias = static_cast<const float*>(Append({pair.bias.Cols(rows), rows.size, DType::kF32, pair.scale}));
    }
  }

  LoraFactors PutPair(const MatrixShard& part, const Pair& pair) {
    if (!pair) return {};
    LoraFactors record = {.rank = static_cast<int32_t>(Padded(pair.rank())), .scale = pair.scale};
    PutA(part, pair, record);
    PutB(part, pair, record);
    return record;
  }

  const void* PutReplacement(const MatrixShard& part, const HostTensor& weight) {
    const Matrix whole = Matrix::Of(weight);
    const Matrix mine = whole.Rows(target_.base.axis == ShardAxis::kEmbedding ? part.cols : part.rows);
    return Put(mine, mine.cols);
  }

 private:
  bool partial() const { return target_.base.axis == ShardAxis::kInputs || target_.base.axis == ShardAxis::kEmbedding; }

  void PutBandsOfB(const MatrixShard& part, const Pair& pair, LoraFactors& record) {
    record.b = reinterpret_cast<const void*>(next_);
    record.b_rows = static_cast<int32_t>(part.rows.size);
    for (const Range band : part.bands) Append({pair.b.Rows(band), Padded(pair.rank()), sharding_.dtype});
    if (!pair.bias) return;
    record.bias = reinterpret_cast<const float*>(next_);
    for (const Range band : part.bands) AppendUnaligned({pair.bias.Cols(band), band.size, DType::kF32, pair.scale});
    Align();
  }

  const void* Put(const Matrix& matrix, int64_t width) {
    for (const Stored* list : std::array<const Stored*, 2>{&common_, &stored_}) {
      const auto found = std::ranges::find(*list, matrix, &Stored::value_type::first);
      if (found != list->end()) return reinterpret_cast<const void*>(found->second);
    }
    stored_.emplace_back(matrix, next_);
    return Append({matrix, width, sharding_.dtype});
  }

  void Align() { next_ = RoundUp(static_cast<int64_t>(next_), kBlockAlignment); }

  const void* Append(const Block& whole) {
    const void* address = AppendUnaligned(whole);
    Align();
    return address;
  }

  const void* AppendUnaligned(const Block& whole) {
    const uintptr_t address = next_;
    next_ += whole.bytes();
    if (blocks_ != nullptr && whole.bytes() > 0) {
      const int64_t row_bytes = whole.bytes() / whole.source.rows;
      const int64_t step = std::max<int64_t>(1, kBlockBytes / row_bytes);
      for (int64_t row = 0; row < whole.source.rows; row += step) {
        Block& block = blocks_->emplace_back(whole);
        block.source = whole.source.Rows({row, std::min(step, whole.source.rows - row)});
        block.address = address + row * row_bytes;
      }
    }
    return reinterpret_cast<const void*>(address);
  }

  const LoraTarget& target_;
  const Sharding& sharding_;
  const Stored& common_;
  bool sharded_;
  uintptr_t next_;
  std::vector<Block>* blocks_;
  Stored stored_;
};

bool Sharding::Reduces(const LoraTarget& target) const {
  return fully_sharded && topology.tp_size > 1 && target.base.axis != ShardAxis::kNone &&
         target.base.axis != ShardAxis::kHeads;
}

TargetLayout::TargetLayout(const LoraTarget& target, const TargetFactors& factors, const Sharding& sharding,
                           uintptr_t address)
    : target_(target), factors_(factors), sharding_(sharding), address_(address) {
  Cutter cutter(*this, address, &common_blocks_);
  CutCommon(cutter);
  common_ = cutter.stored();
  common_bytes_ = static_cast<int64_t>(cutter.next() - address);
  if (!target.base.routed()) return;

  size_t experts = 0;
  for (const PartFactors& part : factors.parts) experts = std::max(experts, part.pairs.size());
  std::array<LoraFactors, kMaxLoraParts> ignored;
  for (size_t expert = 0; expert < experts; ++expert) {
    Cutter counter(*this, 0, nullptr);
    CutExpert(counter, static_cast<int>(expert), ignored);
    cell_bytes_ = std::max(cell_bytes_, static_cast<int64_t>(counter.next()));
  }
}

void TargetLayout::CutCommon(Cutter& cutter) {
  const size_t parts = target_.base.parts.size();
  if (!target_.base.routed()) {
    for (size_t i = 0; i < parts; ++i) {
      const std::vector<Pair>& pairs = factors_.parts[i].pairs;
      common_records_.push_back(cutter.PutPair(target_.base.parts[i], pairs.empty() ? Pair{} : pairs[0]));
    }
    if (factors_.replacement != nullptr) {
      common_records_[0].replacement = cutter.PutReplacement(target_.base.parts[0], *factors_.replacement);
    }
    if (target_.base.groups > 1) common_records_ = ByGroup(common_records_[0], target_.base.groups, sharding_.dtype);
    return;
  }
  for (size_t i = 0; i < parts; ++i) {
    const PartFactors& part = factors_.parts[i];
    LoraFactors ignored;
    if (part.one_a) cutter.PutA(target_.base.parts[i], part.pairs[0], ignored);
    if (part.one_b) cutter.PutB(target_.base.parts[i], part.pairs[0], ignored);
  }
  // Shared experts may have another LoRA rank, and are replicated on most ranks, so they are stored outside the cells.
  for (int slice = 0; slice < target_.base.shared_experts; ++slice) {
    for (size_t i = 0; i < parts; ++i) {
      const Pair& whole = factors_.parts[i].shared;
      const MatrixShard& part = target_.base.parts[i];
      common_records_.push_back(cutter.PutPair(part, whole ? SliceOf(target_, part, whole, slice) : Pair{}));
    }
  }
}

void TargetLayout::CutExpert(Cutter& cutter, int expert, std::span<LoraFactors> records) const {
  for (size_t i = 0; i < target_.base.parts.size(); ++i) {
    const std::vector<Pair>& pairs = factors_.parts[i].pairs;
    records[i] = cutter.PutPair(target_.base.parts[i], pairs.empty() ? Pair{} : pairs[expert]);
  }
}

void TargetLayout::LayOutExpert(int expert_slot, int expert, std::vector<Block>& blocks,
                                std::span<LoraFactors> records) const {
  const auto parts = std::ssize(target_.base.parts);
  if (expert >= target_.base.experts) {
    std::copy_n(common_records_.begin() + (expert - target_.base.experts) * parts, parts, records.begin());
    return;
  }
  Cutter cutter(*this, address_ + common_bytes_ + expert_slot * cell_bytes_, &blocks);
  CutExpert(cutter, expert, records);
}

std::vector<LoraFactors> TargetLayout::LayOut(std::span<const int32_t> experts, std::vector<Block>& blocks) const {
  blocks.insert(blocks.end(), common_blocks_.begin(), common_blocks_.end());
  if (!target_.base.routed()) return common_records_;
  const size_t parts = target_.base.parts.size();
  std::vector<LoraFactors> records(experts.size() * parts);
  for (int index = 0; index < std::ssize(experts); ++index) {
    LayOutExpert(index, experts[index], blocks, std::span(records).subspan(index * parts, parts));
  }
  return records;
}

}  // namespace moiety

#include "parallel/split_product.h"

#include <vector>

namespace moiety {
namespace {

// Tables give a place in peer memory in units of this many bytes, so every row there starts on one.
constexpr int64_t kUnitBytes = 16;
// A slice is whole tiles of the matrix kernels.
constexpr int64_t kSliceAlignment = 128;

}  // namespace

SplitProduct::SplitProduct(const Shape& shape, const Topology& topology, int ranks_per_host)
    : shape_(shape),
      tp_size_(topology.tp_size),
      member_(topology.rank % ranks_per_host),
      groups_(ranks_per_host / topology.tp_size),
      slice_(RoundUp(CeilDiv(shape.out, groups_), kSliceAlignment)) {
  const int64_t all_rows = groups_ * shape.max_rows;
  shared_memory_.Plan(own_inputs_, shape.dtype, shape.max_rows, RoundUp(shape.in, kUnitBytes / SizeOf(shape.dtype)));
  shared_memory_.Plan(own_slices_, DType::kF32, all_rows, slice_);
  private_memory_.Plan(all_inputs_, shape.dtype, all_rows, shape.in);
  private_memory_.Plan(outputs_, DType::kF32, all_rows, slice_);
  for (View* table : {&in_order_, &input_table_, &output_table_}) table_memory_.Plan(*table, DType::kI32, all_rows, 1);
}

Status SplitProduct::Allocate(Backend& backend, PeerMemory& peers) {
  backend_ = &backend;
  peers_ = &peers;
  shared_memory_.PlaceAt(peers.data(member_));
  RETURN_IF_ERROR(private_memory_.Allocate(backend.device(), MemoryTag::kKvCache));
  RETURN_IF_ERROR(table_memory_.Allocate(backend.device(), MemoryTag::kScratch));
  return FillTables();
}

Status SplitProduct::FillTables() {
  const auto fill = [this](View table, const auto& entry) {
    std::vector<int32_t> entries;
    for (int64_t row = 0; row < shape_.max_rows; ++row) {
      for (int group = 0; group < groups_; ++group) entries.push_back(static_cast<int32_t>(entry(row, group)));
    }
    return backend_->device().Transfer(View::Dense(entries.data(), DType::kI32, table.rows, 1), table);
  };
  // Where `own` lies for the rank of `group` that has the same shard as this one.
  const auto place = [this](View own, int group) {
    const int64_t member = int64_t{group} * tp_size_ + member_ % tp_size_;
    return (own.as<char>() - peers_->data(member_) + member * peers_->stride()) / kUnitBytes;
  };
  RETURN_IF_ERROR(fill(in_order_, [this](int64_t row, int group) { return row * groups_ + group; }));
  RETURN_IF_ERROR(fill(input_table_, [&](int64_t row, int group) { return place(own_inputs_.Rows(row, 1), group); }));
  return fill(output_table_, [&](int64_t row, int group) {
    return place(own_slices_.Rows(row * groups_ + member_ / tp_size_, 1), group);
  });
}

// Each buffer is written again only after the other barrier, by when all ranks have read it.
View SplitProduct::Run(View x, Multiply multiply) const {
  MOIETY_CHECK(x.rows <= shape_.max_rows);
  const int64_t all_rows = groups_ * x.rows;
  // Unlike Device::Copy, this overlaps the kernels around it.
  backend_->GatherRows(x, in_order_.as<int32_t>(), own_inputs_.Rows(0, x.rows).Cols(0, x.cols));
  Fetch(input_table_, all_inputs_.Rows(0, all_rows));
  multiply(all_inputs_.Rows(0, all_rows), {member_ / tp_size_ * slice_, slice_}, own_slices_.Rows(0, all_rows));
  Fetch(output_table_, outputs_.Rows(0, all_rows));
  return outputs_.Shaped(x.rows, groups_ * slice_).Cols(0, shape_.out);
}

void SplitProduct::Fetch(View table, View out) const {
  peers_->Barrier();
  const int64_t units = int64_t{groups_} * tp_size_ * peers_->stride() / kUnitBytes;
  const View from_each_unit{peers_->data(0), out.dtype, units, out.cols, kUnitBytes / SizeOf(out.dtype)};
  backend_->GatherRows(from_each_unit, table.as<int32_t>(), out);
}

}  // namespace moiety

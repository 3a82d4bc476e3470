#include "tests/kernels/adapters.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace moiety::testing {

std::string Describe(const AdapterSpec& spec) {
  if (spec.ranks.empty()) return "no adapters";
  return absl::StrCat("adapter ranks ", absl::StrJoin(spec.ranks, ","), spec.sharded ? " sharded" : "",
                      spec.bias ? " bias" : "", spec.replace ? " replacement" : "");
}

void PeerReducer::Sum(View values) {
  ASSERT_TRUE(values.dtype == DType::kF32 && values.dense());
  std::vector<float> sums(values.elements());
  const View host = View::Dense(sums.data(), DType::kF32, values.rows, values.cols);
  const size_t call = calls_++;
  Require(device_.Synchronize());
  if (!sums.empty()) Require(device_.Transfer(values, host));
  EXPECT_TRUE(AllFinite(sums.data(), DType::kF32, values.elements())) << "sum " << call << " has unwritten elements";
  given_[peer_].push_back(sums);

  const auto& other = given_[1 - peer_];
  if (call >= other.size() || sums.empty()) return;
  ASSERT_EQ(other[call].size(), sums.size()) << "the peers' layouts differ in sum " << call;
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += other[call][i];
  Require(device_.Transfer(host, values));
}

void PeerReducer::Run(const std::function<void(int)>& work) {
  given_ = {};
  size_t rounds = 0;
  do {
    for (const int peer : {1, 0}) {
      peer_ = peer;
      calls_ = 0;
      given_[peer].clear();
      work(peer);
      Require(device_.Synchronize());
    }
    ASSERT_EQ(given_[0].size(), given_[1].size()) << "the peers made different numbers of sums";
  } while (++rounds < calls_);
}

Adapters::Adapters(Rig& rig, AdapterSpec spec, AdaptedShape shape)
    : rig_(rig), spec_(std::move(spec)), shape_(std::move(shape)) {
  for (size_t p = 0; p < shape_.parts.size(); ++p) part_begin_[p + 1] = part_begin_[p] + shape_.parts[p];
  for (int slot = 0; slot < slots(); ++slot) {
    for (int expert = 0; expert < shape_.experts; ++expert) {
      for (int part = 0; part < std::ssize(shape_.parts); ++part) records_.push_back(MakeRecord(slot, expert, part));
    }
  }
  Rearrange(Iota(slots()), Iota(shape_.experts));
}

Adapters::Record Adapters::MakeRecord(int slot, int expert, int part) {
  Record record;
  const int out = shape_.parts[part];
  if (spec_.replace && (slot == 1 || slot == 2)) {
    record.replacement =
        shape_.embedding ? rig_.Random(rig_.weights(), shape_.in, out) : rig_.RandomWeight(out, shape_.in);
    for (LoraFactors& factors : record.factors) factors.replacement = record.replacement.view().data;
  }
  const int rank = spec_.ranks[slot];
  if (rank == 0 || (expert + part > 0 && (slot + expert + part) % 3 == 0)) return record;

  const int used = slot % 2 == 1 && !shape_.embedding ? rank - 3 : rank;  // The rest is padding.
  const int cut = spec_.sharded && !shape_.embedding ? used / 2 : used;
  const int b_rows = spec_.sharded ? out / 2 : out;
  record.b = rig_.RandomWeight(b_rows, rank);
  if (spec_.bias) record.bias = rig_.Random(DType::kF32, 1, b_rows, 0.5);
  for (int peer = 0; peer < (spec_.sharded ? 2 : 1); ++peer) {
    LoraFactors& factors = record.factors[peer];
    factors.rank = rank;
    factors.a_begin = peer == 0 && !shape_.embedding ? used - cut : 0;
    factors.a_rows = peer == 0 || shape_.embedding ? cut : used - cut;
    factors.b_begin = slot % 2 == 0 ? out - b_rows : 0;
    factors.b_rows = b_rows;
    factors.scale = 0.5F + 0.125F * static_cast<float>(slot + part);
    record.a[peer] =
        shape_.embedding ? rig_.Random(rig_.weights(), shape_.in, rank) : rig_.RandomWeight(factors.a_rows, shape_.in);
    factors.a = record.a[peer].view().data;
    factors.b = record.b.view().data;
    factors.bias = record.bias.view().as<float>();
  }
  return record;
}

const Adapters::Record& Adapters::RecordOf(int slot, int expert, int part) const {
  return records_[(slot * shape_.experts + expert) * shape_.parts.size() + part];
}

void Adapters::Rearrange(const std::vector<int32_t>& slots, const std::vector<int32_t>& experts) {
  const int parts = static_cast<int>(shape_.parts.size());
  for (int peer = 0; peer < 2; ++peer) {
    std::vector<LoraFactors> table(records_.size());
    for (int i = 0; i < std::ssize(table); ++i) {
      const int slot = slots[i / parts / shape_.experts];
      table[(slot * shape_.experts + experts[i / parts % shape_.experts]) * parts + i % parts] =
          records_[i].factors[peer];
    }
    tables_[peer] = rig_.Structs(table);
  }
}

LoraArgs Adapters::Args(const Tensor& row_slots, int peer, Reducer* reducer) const {
  if (slots() == 0) return {};
  return {.table = tables_[peer].view().as<LoraFactors>(),
          .row_slots = row_slots.ints(),
          .slots = slots(),
          .max_rank = *std::max_element(spec_.ranks.begin(), spec_.ranks.end()),
          .parts = static_cast<int>(shape_.parts.size()),
          .part_begin = part_begin_,
          .replaces = spec_.replace,
          .reduce = spec_.sharded ? reducer : nullptr};
}

const Tensor& Adapters::WeightFor(int slot, const Tensor& base) const {
  return slot >= 0 && RecordOf(slot, 0, 0).replacement.view() ? RecordOf(slot, 0, 0).replacement : base;
}

void Adapters::Expand(const Record& record, const Row& shrunk, double* y) {
  const LoraFactors& factors = record.factors[0];
  for (int j = 0; j < factors.b_rows; ++j) {
    y[factors.b_begin + j] += record.b.Dot(j, shrunk.data()) + (record.bias.view() ? record.bias.at(0, j) : 0);
  }
}

Row Adapters::Project(const Tensor& base, int slot, int expert, const Row& x, const Row& base_x) const {
  const Tensor& weight = WeightFor(slot, base);
  Row y(part_begin_[shape_.parts.size()]);
  for (int64_t j = 0; j < std::ssize(y); ++j)
    y[j] = weight.Dot(expert * std::ssize(y) + j, (base_x.empty() ? x : base_x).data());
  for (int part = 0; slot >= 0 && part < std::ssize(shape_.parts); ++part) {
    const Record& record = RecordOf(slot, expert, part);
    Row shrunk(record.factors[0].rank);
    for (int peer = 0; peer < 2; ++peer) {
      const LoraFactors& factors = record.factors[peer];
      for (int i = 0; i < factors.a_rows; ++i) {
        shrunk[factors.a_begin + i] += factors.scale * record.a[peer].Dot(i, x.data());
      }
    }
    Expand(record, shrunk, &y[part_begin_[part]]);
  }
  return y;
}

void Adapters::AddEmbeddingTerm(int slot, int token, Row& y) const {
  if (slot < 0) return;
  const Record& record = RecordOf(slot, 0, 0);
  Row shrunk(record.factors[0].rank);
  if (!shrunk.empty() && token >= 0 && token < (spec_.sharded ? 2 : 1) * shape_.in) {
    shrunk = record.a[token / shape_.in].row(token % shape_.in);
    for (double& value : shrunk) value *= record.factors[0].scale;
  }
  Expand(record, shrunk, y.data());
}

Row Adapters::MergedRow(const Tensor& base, int slot, int row) const {
  Row merged = base.row(row);
  if (slot < 0) return merged;
  const Record& record = RecordOf(slot, 0, 0);
  for (int i = 0; i < record.factors[0].a_rows; ++i) {
    const double factor = record.factors[0].scale * record.b.at(row, i);
    for (int c = 0; c < shape_.in; ++c) merged[c] += factor * record.a[0].at(i, c);
  }
  return merged;
}

std::vector<int32_t> RandomRowSlots(Rig& rig, int rows, int slots) {
  std::vector<int32_t> row_slots;
  for (int slot = 0; std::ssize(row_slots) < rows && slots > 0; slot = rig.Below(slots + 1) - 1) {
    row_slots.insert(row_slots.end(), rig.Below(2) == 0 ? 1 : 1 + rig.Below(1 + rows / 5), slot);
  }
  row_slots.resize(rows, -1);
  return row_slots;
}

}  // namespace moiety::testing

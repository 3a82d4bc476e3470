// Splits a product among the data-parallel groups of a host, which all hold the same weight. With few rows, such a
// product takes as long as reading the weight. So each rank multiplies the rows of all groups by its own slice of the
// weight, and they fetch their outputs from each other's memory.
#pragma once

#include <absl/functional/function_ref.h>

#include "kernels/arena.h"
#include "kernels/backend.h"
#include "parallel/peer_memory.h"
#include "parallel/topology.h"

namespace moiety {

class SplitProduct {
 public:
  struct Shape {
    int64_t max_rows = 0;  // Of one group.
    int64_t in = 0;
    int64_t out = 0;            // The most that any rank's weight has.
    DType dtype = DType::kF32;  // Of the inputs. Outputs are F32.
  };
  // Multiplies `x` by the weight's rows `outputs`, as far as it has them, into the first columns of `out`.
  using Multiply = absl::FunctionRef<void(View x, Range outputs, View out)>;

  // Plans the buffers, and takes no memory yet. A host must consist of whole tensor-parallel groups.
  SplitProduct(const Shape& shape, const Topology& topology, int ranks_per_host);
  SplitProduct(const SplitProduct&) = delete;
  SplitProduct& operator=(const SplitProduct&) = delete;

  int64_t max_rows() const { return shape_.max_rows; }
  // The memory that it needs of `peers`, and besides that.
  int64_t shared_bytes() const { return shared_memory_.bytes(); }
  int64_t private_bytes() const { return private_memory_.bytes() + table_memory_.bytes(); }
  // `backend` and `peers` must outlive it.
  Status Allocate(Backend& backend, PeerMemory& peers);

  // Collective over the host, whose ranks must all have the same number of rows. Returns [rows, Shape::out], which is
  // valid until the next call.
  View Run(View x, Multiply multiply) const;

 private:
  // Fills `out`, whose row r * groups + g comes from where `table` says, in the memory of group g's rank.
  void Fetch(View table, View out) const;
  Status FillTables();

  Shape shape_;
  int tp_size_;
  int member_;  // This rank's position on its host.
  int groups_;  // On this host.
  int64_t slice_;
  Backend* backend_ = nullptr;
  PeerMemory* peers_ = nullptr;
  Arena shared_memory_;
  View own_inputs_;
  View own_slices_;  // This rank's slice of the outputs of `all_inputs_`.
  Arena private_memory_;
  View all_inputs_;  // Row r of group g is row r * groups + g.
  View outputs_;     // Each row's slices follow each other.
  Arena table_memory_;
  View in_order_;  // 0, 1, 2 and so on.
  View input_table_;
  View output_table_;
};

}  // namespace moiety

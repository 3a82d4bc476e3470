// Reading safetensors files. Files are mapped, so only the bytes that a caller touches are read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/status.h"

namespace moiety {

using Shape = std::vector<int64_t>;

// Formats a shape for a message, as "[2, 3]".
std::string ShapeText(const Shape& shape);

// The bytes of a dense tensor; an error for a negative or overflowing shape.
StatusOr<int64_t> ByteSize(DType dtype, const Shape& shape);

// A named dense tensor in host memory that someone else owns. `data` need not be aligned.
struct HostTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  const std::byte* data = nullptr;

  int64_t elements() const;
  int64_t bytes() const { return elements() * SizeOf(dtype); }
};

// Tensors, and whatever keeps their bytes alive.
struct TensorSet {
  std::vector<HostTensor> tensors;
  std::vector<std::shared_ptr<const void>> owners;
};

// Lists the tensors in the contents of a safetensors file, in file order; they point into `file`. A truncated,
// overlapping or repeated tensor is an error that names it.
StatusOr<std::vector<HostTensor>> ParseSafetensors(std::string_view file);

StatusOr<TensorSet> OpenSafetensors(const std::string& path);

// Opens `folder`/`stem`.safetensors or, if there is none, the shards that `stem`.safetensors.index.json lists.
StatusOr<TensorSet> OpenShardedSafetensors(const std::string& folder, const std::string& stem);

}  // namespace moiety

// The Importer interface: it turns pushed tensors that lie in device memory into weights, without a detour through the
// host. It gives the same bits, and refuses the same values, as ReadCut in runtime/weights/loader.h.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/weight.h"
#include "kernels/device.h"

namespace moiety {

// What the elements of an import's target are, which decides the values that they may have.
enum class ImportKind : uint8_t { kFloats, kCodes, kScales, kIndices };

// Fills a rectangle of one weight matrix from a pushed tensor.
struct Import {
  // Element (r, c) of the whole matrix has the index r * row_step + c * col_step in `source`, which is aligned.
  const void* source = nullptr;
  DType source_type = DType::kF32;
  int64_t row_step = 0;
  int64_t col_step = 1;

  View target;                       // In device memory or from AllocateHost.
  const void* allocation = nullptr;  // Optional, and the same for targets that lie in one allocation.
  int64_t first_row = 0;             // Where the target lies in the whole matrix, counted in elements of its own kind.
  int64_t first_col = 0;
  ImportKind kind = ImportKind::kFloats;
  int index_limit = 0;
  bool compare = false;  // The target is not written, but must hold these values already.

  // If packed, the source holds floats [source_rows, source_cols], and the target gets their codes or their scales.
  WeightFormat quantise_to = WeightFormat::kPlain;
  int64_t source_rows = 0;
  int64_t source_cols = 0;
  int block_rows = 1;  // How many rows share a scale. It divides kFp8Group.
  bool power_of_two = false;
  View old_codes;  // Optional: the codes against which changes are counted. It may be the target.
};

struct ImportResult {
  bool source_not_finite = false;  // Of floats that were to be quantised.
  bool bad_value = false;          // NaN, infinity, or a scale or index out of range. It may have been written.
  bool differs = false;            // With `compare`.
  int64_t changed_codes = 0;
};

// Device memory that the other ranks of the host can map.
struct SharedBuffer {
  Buffer memory;
  int64_t bytes = 0;
  std::string handle;
};

// Calls come one at a time, from any thread. They run outside the device's queue, and return when they are done.
class Importer {
 public:
  virtual ~Importer() = default;

  virtual StatusOr<SharedBuffer> AllocateShared(int64_t bytes) = 0;
  // Maps another rank's SharedBuffer, for imports to read. Release the mapping before that rank frees the buffer.
  virtual StatusOr<Buffer> MapShared(const std::string& handle) = 0;

  // The imports run in any order, so none may read what another writes.
  virtual StatusOr<std::vector<ImportResult>> Run(std::span<const Import> imports) = 0;
};

std::unique_ptr<Importer> MakeCpuImporter();
// `device` is a CUDA back end's, and must outlive the importer.
std::unique_ptr<Importer> MakeCudaImporter(Device& device);

}  // namespace moiety

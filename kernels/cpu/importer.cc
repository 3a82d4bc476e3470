// The CPU's Importer. Its shared buffers are files in memory.
#include "kernels/importer.h"

#include "core/shared_file.h"
#include "core/wire.h"
#include "kernels/import_tile.h"

namespace moiety {
namespace {

struct OneLane {
  static constexpr int kLanes = 1;
  static int Lane() { return 0; }
  static float Max(float value) { return value; }
  static float FromHalf(uint16_t bits) {
    float value = 0;
    Convert(&bits, DType::kF16, &value, DType::kF32, 1);
    return value;
  }
  static uint16_t ToBf16(float value) { return FloatToBf16(value); }
};

class HostImporter final : public Importer {
 public:
  StatusOr<SharedBuffer> AllocateShared(int64_t bytes) override {
    ASSIGN_OR_RETURN(const std::shared_ptr<SharedFile> file, SharedFile::Create());
    RETURN_IF_ERROR(file->Grow(bytes));
    ASSIGN_OR_RETURN(const std::shared_ptr<WritableMapping> mapping, WritableMapping::Create(*file, bytes));
    ASSIGN_OR_RETURN(std::byte* const data, mapping->Writable(0, bytes, /*warm=*/false));
    return SharedBuffer{Buffer(data, [file, mapping](void* /*data*/) {}), bytes, wire::Encode(file->address())};
  }

  StatusOr<Buffer> MapShared(const std::string& handle) override {
    ASSIGN_OR_RETURN(const auto mapping, MapSharedFile(wire::Decode<SharedFileAddress>(handle)));
    return Buffer(std::const_pointer_cast<std::byte>(mapping));
  }

  StatusOr<std::vector<ImportResult>> Run(std::span<const Import> imports) override {
    std::vector<ImportResult> results;
    for (const Import& import : imports) {
      TileImport<OneLane> lane(import);
      for (int64_t tile = 0; tile < ImportTiles(import).count(); ++tile) lane.Run(tile);
      results.push_back(lane.result());
    }
    return results;
  }
};

}  // namespace

std::unique_ptr<Importer> MakeCpuImporter() { return std::make_unique<HostImporter>(); }

}  // namespace moiety

#include "runtime/sync/manifest.h"

#include "core/text.h"

namespace moiety {
namespace {

constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxDimensions = 8;

}  // namespace

int64_t TensorSpec::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Status CheckSpec(const TensorSpec& spec) {
  const auto tensor = [&spec] { return "tensor " + Quoted(spec.name); };
  if (spec.name.empty() || spec.name.size() > kMaxNameBytes) {
    return Invalid(tensor(), ": a name must have 1 to ", kMaxNameBytes, " bytes");
  }
  if (spec.shape.size() > kMaxDimensions) return Invalid(tensor(), " has more than ", kMaxDimensions, " dimensions");
  const StatusOr<int64_t> bytes = ByteSize(spec.dtype, spec.shape);
  if (!bytes.ok()) return WithContext(bytes.status(), tensor());
  if (*bytes > kMaxPushedBytes) {
    return absl::ResourceExhaustedError(
        absl::StrCat(tensor(), " has ", BytesText(*bytes), ", more than any host holds"));
  }
  if (spec.delta && (spec.changed < 0 || spec.changed > spec.elements())) {
    return Invalid(tensor(), " has ", spec.elements(), " elements, but its delta changes ", spec.changed);
  }
  return OkStatus();
}

}  // namespace moiety

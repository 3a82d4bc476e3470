#include "lora/adapter.h"

#include <algorithm>

#include "core/parallel_for.h"
#include "core/text.h"

namespace moiety {
namespace {

constexpr int64_t kScanElements = 1 << 20;

struct Run {
  const HostTensor* tensor = nullptr;
  Range elements;
};

bool IsFinite(const Run& run) {
  const DType dtype = run.tensor->dtype;
  const std::byte* data = run.tensor->data + run.elements.begin * SizeOf(dtype);
  if (dtype != DType::kF64) return AllFinite(data, dtype, run.elements.size);
  std::vector<float> narrowed(run.elements.size);  // A finite double may overflow.
  Convert(data, dtype, narrowed.data(), DType::kF32, run.elements.size);
  return AllFinite(narrowed.data(), DType::kF32, run.elements.size);
}

// The tensors' elements, cut into pieces of about kScanElements.
std::vector<std::vector<Run>> Pieces(const std::vector<HostTensor>& tensors) {
  std::vector<std::vector<Run>> pieces;
  int64_t filled = kScanElements;
  for (const HostTensor& tensor : tensors) {
    const int64_t elements = IsPlainFloat(tensor.dtype) ? tensor.elements() : 0;
    for (int64_t first = 0; first < elements; first += kScanElements) {
      if (filled >= kScanElements) {
        pieces.emplace_back();
        filled = 0;
      }
      pieces.back().push_back({&tensor, {first, std::min(kScanElements, elements - first)}});
      filled += pieces.back().back().elements.size;
    }
  }
  return pieces;
}

}  // namespace

bool TargetFactors::adapted() const {
  return replacement != nullptr ||
         std::ranges::any_of(parts, [](const PartFactors& part) { return !part.pairs.empty() || part.shared; });
}

void ApplyCopies(Adapter& adapter) {
  for (const BaseCopy& copy : adapter.copies) {
    if (!copy.differs) continue;
    for (const int target : copy.targets) adapter.targets[target].replacement = copy.tensor;
  }
}

Status CheckFinite(const Adapter& adapter, int share, int shares, int threads) {
  const std::vector<std::vector<Run>> pieces = Pieces(adapter.source.tensors);
  const int64_t first = std::ssize(pieces) * share / shares;
  const int64_t end = std::ssize(pieces) * (share + 1) / shares;
  return ParallelFor(end - first, {threads}, [&](int, int64_t index) {
    for (const Run& run : pieces[first + index]) {
      if (IsFinite(run)) continue;
      return Invalid("tensor ", Quoted(run.tensor->name),
                     " holds NaN or infinity; training has diverged, so go back to an earlier checkpoint");
    }
    return OkStatus();
  });
}

}  // namespace moiety

// Vector types, loads and stores for simd_products.cc and simd_rows.cc. The Highway library compiles those files once
// for each instruction set, and the toggling include guard lets this header be included each time.
#if defined(MOIETY_KERNELS_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOIETY_KERNELS_CPU_SIMD_INL_H_
#undef MOIETY_KERNELS_CPU_SIMD_INL_H_
#else
#define MOIETY_KERNELS_CPU_SIMD_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vec = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// Loads `count` values and fills the other lanes with zeros. It reads no memory beyond those values.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadFirst(Tag tag, const hn::TFromD<Tag>* from, int64_t count) {
#if HWY_MEM_OPS_MIGHT_FAULT
  hn::TFromD<Tag> padded[hn::MaxLanes(Tag())] = {};
  std::memcpy(padded, from, count * sizeof(*from));
  return hn::LoadU(tag, padded);
#else
  return hn::MaskedLoad(hn::FirstN(tag, count), tag, from);
#endif
}

// `count` is at most kLanes.
HWY_INLINE Vec LoadFloats(const float* from, int64_t count) {
  return count == kLanes ? hn::LoadU(kFloats, from) : LoadFirst(kFloats, from, count);
}

HWY_INLINE Vec LoadFloats(const uint16_t* bf16, int64_t count) {
  const hn::Rebind<uint16_t, Floats> halves;
  const auto bits = count == kLanes ? hn::LoadU(halves, bf16) : LoadFirst(halves, bf16, count);
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<Floats>(), bits)));
}

HWY_INLINE void StoreFloats(Vec values, int64_t count, float* to) {
  if (count == kLanes) {
    hn::StoreU(values, kFloats, to);
  } else {
    float lanes[kLanes];
    hn::StoreU(values, kFloats, lanes);
    std::memcpy(to, lanes, count * sizeof(float));
  }
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

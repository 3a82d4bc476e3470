// The vectorised functions of one row in simd.h: maximum, exponentials, sum of squares and the MLP's activation. A
// last, partial vector takes the same instructions as the others, so an element's result does not depend on its place.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_rows.cc"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moiety::cpu::HWY_NAMESPACE {
namespace {

// exp(x) for x <= 0. Tiny results become 0, since subnormal numbers are slow. NaN is passed through, which Highway's
// Exp would not do.
HWY_INLINE Vec ExpOfNegative(Vec x) {
  const Vec least = hn::Set(kFloats, -80.0F);
  const Vec power = hn::Exp(kFloats, hn::Max(x, least));
  return hn::IfThenZeroElse(hn::Lt(x, least), hn::IfThenElse(hn::IsNaN(x), x, power));
}

// min(x, limit), but NaN is passed through.
HWY_INLINE Vec AtMost(Vec x, Vec limit) { return hn::IfThenElse(hn::Gt(x, limit), limit, x); }

HWY_INLINE float Total(Vec sums) { return hn::GetLane(hn::SumOfLanes(kFloats, sums)); }

}  // namespace

float Largest(const float* x, int64_t count) {
  Vec tops = hn::Set(kFloats, -HUGE_VALF);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) tops = hn::Max(tops, hn::LoadU(kFloats, x + i));
  float top = hn::GetLane(hn::MaxOfLanes(kFloats, tops));
  for (; i < count; ++i) top = std::max(top, x[i]);
  return top;
}

float Exponentials(const float* x, int64_t count, float top, float scale, float* out) {
  Vec sums = hn::Zero(kFloats);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t lanes = std::min(kLanes, count - i);
    const Vec exponents = hn::Mul(hn::Sub(LoadFloats(x + i, lanes), hn::Set(kFloats, top)), hn::Set(kFloats, scale));
    const Vec powers = hn::IfThenElseZero(hn::FirstN(kFloats, lanes), ExpOfNegative(exponents));
    StoreFloats(powers, lanes, out + i);
    sums = hn::Add(sums, powers);
  }
  return Total(sums);
}

float SumOfSquares(const float* x, int64_t count) {
  Vec sums = hn::Zero(kFloats);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec values = LoadFloats(x + i, std::min(kLanes, count - i));
    sums = hn::MulAdd(values, values, sums);
  }
  return Total(sums);
}

void Activate(const Activation& activation, const float* gate, const float* up, int64_t count, float* out) {
  const Vec one = hn::Set(kFloats, 1.0F);
  const Vec limit = hn::Set(kFloats, activation.limit);
  const Vec sharpness = hn::Set(kFloats, activation.sharpness);
  const Vec up_offset = hn::Set(kFloats, activation.up_offset);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t lanes = std::min(kLanes, count - i);
    const Vec g = AtMost(LoadFloats(gate + i, lanes), limit);
    const Vec u = hn::Neg(AtMost(hn::Neg(AtMost(LoadFloats(up + i, lanes), limit)), limit));
    const Vec x = hn::Mul(g, sharpness);
    const Vec power = ExpOfNegative(hn::Neg(hn::Abs(x)));
    const Vec sigmoid = hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), power, one), hn::Add(one, power));
    StoreFloats(hn::Mul(hn::Mul(g, sigmoid), hn::Add(u, up_offset)), lanes, out + i);
  }
}

}  // namespace moiety::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moiety::cpu {

HWY_EXPORT(Largest);
HWY_EXPORT(Exponentials);
HWY_EXPORT(SumOfSquares);
HWY_EXPORT(Activate);

float Largest(const float* x, int64_t count) { return HWY_DYNAMIC_DISPATCH(Largest)(x, count); }

float Exponentials(const float* x, int64_t count, float top, float scale, float* out) {
  return HWY_DYNAMIC_DISPATCH(Exponentials)(x, count, top, scale, out);
}

float SumOfSquares(const float* x, int64_t count) { return HWY_DYNAMIC_DISPATCH(SumOfSquares)(x, count); }

void Activate(const Activation& activation, const float* gate, const float* up, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(Activate)(activation, gate, up, count, out);
}

}  // namespace moiety::cpu
#endif

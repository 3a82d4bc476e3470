// Linear and Route with a norm before them, which a GPU runs inside their kernels for a few rows. Each is compared with
// the two operations called apart.
#include <utility>

#include "tests/kernels/adapters.h"
#include "tests/kernels/weights.h"

namespace moiety::testing {
namespace {

struct NormCase {
  int cols = 0;
  bool residual = true;
  bool in_place = false;
  Layout layout = Layout::kDense;
};

constexpr NormCase kNormCases[] = {{2048},
                                   {2880},
                                   {200, true, false, Layout::kPadded},
                                   {512, false, true},
                                   {7168},
                                   {64, true, false, Layout::kUnaligned}};

// Two copies of one norm's operands.
class TwinNorms {
 public:
  TwinNorms(Rig& rig, const NormCase& c, int rows) : rig_(rig), case_(c), weight_(rig.RandomScales(c.cols)) {
    const Tensor x = rig.Random(rig.activations(), rows, c.cols);
    const Tensor residual = rig.Random(DType::kF32, rows, c.cols);
    for (Operands* operands : {&leading_, &apart_}) {
      *operands = {rig.Select(x, Iota(rows), c.layout),
                   c.residual ? rig.Select(residual, Iota(rows), c.layout) : Tensor(),
                   rig.Poisoned(rig.activations(), rows, c.cols, c.layout)};
    }
  }

  // Calls queue(x, &norm) several times without a wait, as layers do, and then queue_apart(x) on the last result.
  void Check(const std::function<void(View, const NormArgs*)>& queue, const std::function<void(View)>& queue_apart) {
    const NormArgs leading = Args(leading_);
    for (int layer = 0; layer < (case_.in_place ? 1 : 3); ++layer) {
      queue(leading.out, &leading);
      rig_.backend().Norm(Args(apart_));
    }
    queue_apart(leading.out);
    Result(apart_).Download();
    ExpectRows("normed", Result(leading_), rig_.Tolerance(2), [&](int64_t r) { return Result(apart_).row(r); });
    if (!case_.residual) return;
    apart_.residual.Download();
    ExpectSameBits("residual", leading_.residual, apart_.residual, Iota(static_cast<int>(apart_.residual.rows())));
  }

 private:
  struct Operands {
    Tensor x;
    Tensor residual;
    Tensor out;
  };

  Tensor& Result(Operands& operands) const { return case_.in_place ? operands.x : operands.out; }
  NormArgs Args(Operands& operands) const {
    return {.x = operands.x.view(),
            .residual = operands.residual.view(),
            .x_scale = case_.residual ? 0.75F : 1,
            .weight = weight_.view(),
            .eps = 0.01F,
            .out = Result(operands).view(),
            .weight_offset = 0.5};
  }

  Rig& rig_;
  NormCase case_;
  Tensor weight_;
  Operands leading_;
  Operands apart_;
};

void ExpectSame(const std::string& name, Tensor& got, Tensor& want) {
  want.Download();
  ExpectSameBits(name, got, want, Iota(static_cast<int>(want.rows())));
}

class LeadingNormTest : public KernelTest {
 protected:
  void CheckLinear(const NormCase& c, int outputs, const Packing& packing, const AdapterSpec& spec) {
    const RandomMatrices weight(*this, packing, 1, outputs, c.cols);
    const Adapters adapters(*this, spec, {c.cols, {outputs}});
    for (const int rows : {0, 1, 2, 8, 9}) {
      SCOPED_TRACE(absl::StrCat(rows, " rows of ", c.cols, ", ", Describe(packing), ", ", Describe(spec)));
      const Tensor slots = Ints(RandomRowSlots(*this, rows, adapters.slots()));
      Tensor got = Poisoned(activations(), rows, outputs);
      Tensor want = Poisoned(activations(), rows, outputs);
      const auto queue = [&](View x, const NormArgs* norm, const Tensor& out) {
        backend().Linear(
            {.x = x, .weight = weight.weight(), .lora = adapters.Args(slots), .out = out.view(), .norm = norm});
      };
      TwinNorms(*this, c, rows)
          .Check([&](View x, const NormArgs* norm) { queue(x, norm, got); }, [&](View x) { queue(x, nullptr, want); });
      ExpectSame("out", got, want);
    }
  }

  // With a shared expert. If it is `gated`, its gate reads the normalised rows too.
  void CheckRoute(const NormCase& c, int experts, bool gated, RouterScore score, std::initializer_list<int> sizes) {
    constexpr int kTopK = 4;
    const Tensor weight = RandomWeight(experts, c.cols);
    const Tensor logit_bias = Random(activations(), 1, experts);
    const Tensor gate_weight = RandomWeight(1, c.cols);
    for (const int rows : sizes) {
      SCOPED_TRACE(absl::StrCat(rows, " rows of ", c.cols, ", ", experts, " experts"));
      const Tensor logits = Poisoned(DType::kF32, rows, experts);
      const Tensor gate_logits = Poisoned(DType::kF32, rows, 1);
      const Tensor chosen = Poisoned(DType::kI32, rows, kTopK);
      std::vector<int32_t> some_padding = Iota(rows);
      for (int r = 2; r < rows; r += 7) some_padding[r] = -1;
      const Tensor sequences = Ints(some_padding);
      const auto routes = [&] {
        return std::pair(Poisoned(DType::kI32, rows, kTopK + 1), Poisoned(DType::kF32, rows, kTopK + 1));
      };
      auto got = routes();
      auto want = routes();
      const auto queue = [&](View x, const NormArgs* norm, const std::pair<Tensor, Tensor>& out) {
        backend().Route({.x = x,
                         .weight = weight.weight(),
                         .logits = logits.view(),
                         .logit_bias = logit_bias.view(),
                         .rule = {.top_k = kTopK, .score = score},
                         .appended = 1,
                         .gate_weight = gated ? gate_weight.weight() : Weight{},
                         .gate_logits = gated ? gate_logits.view() : View{},
                         .sequences = sequences.view().as<int32_t>(),
                         .chosen = chosen.view(),
                         .routes = {out.first.view(), out.second.view()},
                         .norm = norm});
      };
      TwinNorms(*this, c, rows)
          .Check([&](View x, const NormArgs* norm) { queue(x, norm, got); }, [&](View x) { queue(x, nullptr, want); });
      ExpectSame("slots", got.first, want.first);
      if (gated) {
        ExpectSame("weights", got.second, want.second);
      } else {
        // Hopper then adds the logits up in another order.
        want.second.Download();
        ExpectRows("weights", got.second, 1e-5, [&](int64_t r) { return want.second.row(r); });
      }
    }
  }
};

TEST_P(LeadingNormTest, OfLinear) {
  for (const NormCase& c : kNormCases) CheckLinear(c, 72, {}, {});
  CheckLinear({256}, 4500, {}, {.ranks = {16, 8}});
  for (const Packing& packing : {kTwelveBits, Packing{WeightFormat::kFp8, 8}, Packing{WeightFormat::kMxfp4}}) {
    CheckLinear({384}, 200, packing, {});
  }
}

TEST_P(LeadingNormTest, OfRoute) {
  const auto sizes = {0, 1, 2, 8, 9, 130};
  for (const NormCase& c : kNormCases) CheckRoute(c, 20, /*gated=*/true, RouterScore::kSoftmax, sizes);
  for (const int experts : {128, 300, 1024}) CheckRoute({512}, experts, /*gated=*/true, RouterScore::kSoftmax, sizes);
}

TEST_P(LeadingNormTest, OfRouteWithoutAGate) {
  CheckRoute({2048}, 128, /*gated=*/false, RouterScore::kSoftmax, {1, 3, 64, 131, 256});
  CheckRoute({328, true, true, Layout::kPadded}, 21, /*gated=*/false, RouterScore::kSigmoid, {0, 2, 9, 250, 257});
}

MOIETY_ON_EACH_BACKEND(LeadingNormTest);

}  // namespace
}  // namespace moiety::testing

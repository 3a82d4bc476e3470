// A random recurrent layer, and what it should compute for a whole sequence, in double precision.
#pragma once

#include <vector>

#include "kernels/recurrent_args.h"
#include "tests/kernels/fixture.h"

namespace moiety::testing {

class RecurrentLayer {
 public:
  RecurrentLayer(Rig& rig, const RecurrentShape& shape);

  const RecurrentShape& shape() const { return shape_; }
  // A row of inputs is x, then the rates.
  int input_width() const { return shape_.x_width() + shape_.rates_width(); }
  RecurrenceArgs Args(View inputs, View states, View page_table, View out) const;
  // The output at each position of a sequence with these inputs.
  std::vector<Row> Reference(const Tensor& inputs) const;
  // What the delta rule multiplies each normalised output by last, given the token's inputs. Ones for Mamba-2.
  Row Gains(const Row& inputs) const;

 private:
  // A token's inputs, with the heads of each kind in order.
  struct Parts {
    Row channels, z, b, a;
  };
  Parts Split(const Row& inputs) const;
  Row Convolved(const std::vector<Parts>& tokens, int position) const;
  Row GatedNorm(Row y, const Row& z) const;

  RecurrentShape shape_;
  Tensor conv_weight_, conv_bias_, a_log_, step_bias_, skip_, norm_;
};

}  // namespace moiety::testing

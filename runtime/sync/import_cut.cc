#include "runtime/sync/import_cut.h"

namespace moiety {
namespace {

ImportKind KindOf(Role role) {
  if (role == Role::kFloats) return ImportKind::kFloats;
  if (role == Role::kCodes) return ImportKind::kCodes;
  return role == Role::kScales ? ImportKind::kScales : ImportKind::kIndices;
}

}  // namespace

Import ImportOf(const Cut& cut, const Arrival& tensor, View target) {
  const DType dtype = tensor.spec->dtype;
  Import import{.source = tensor.data + cut.piece.offset * SizeOf(dtype),
                .source_type = dtype,
                .row_step = cut.piece.row_step,
                .col_step = cut.piece.col_step,
                .target = target,
                .first_row = cut.region.rows.begin,
                .first_col = cut.region.cols.begin,
                .kind = KindOf(cut.parameter->role),
                .index_limit = cut.parameter->limit};
  if (!cut.piece.quantise) return import;
  const Parameter& codes = *cut.codes;
  import.quantise_to = codes.format();
  import.source_rows = codes.total_rows();
  import.source_cols = codes.total_inputs();
  import.block_rows = codes.block_rows;
  import.power_of_two = codes.power_of_two;
  return import;
}

}  // namespace moiety

#include "runtime/inspect/inspect_report.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <map>

#include "core/json.h"
#include "core/text.h"

namespace moiety {
namespace {

using Row = std::vector<std::string>;

std::string Table(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += "  " + row[i] + std::string(widths[i] - row[i].size(), ' ');
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

// Replaces layer and expert numbers by "*", so that tensors of one kind can share a line.
std::string KindOf(const std::string& name) {
  std::vector<std::string> segments = absl::StrSplit(name, '.');
  for (std::string& segment : segments) {
    if (segment == "{e}" || (!segment.empty() && std::ranges::all_of(segment, absl::ascii_isdigit))) segment = "*";
  }
  return absl::StrJoin(segments, ".");
}

std::string UseText(const InspectedTensor& tensor, bool all) {
  if (tensor.maps_to.empty()) return absl::StrCat(tensor.use, tensor.detail.empty() ? "" : ": ", tensor.detail);
  const std::string target = all ? tensor.maps_to : KindOf(tensor.maps_to);
  if (tensor.use == "weight") return tensor.maps_to == tensor.name ? "itself" : target;
  if (tensor.use == "base copy") return absl::StrCat("copy of ", target, ", skipped if equal to the base");
  std::string text = absl::StrCat(tensor.use, " of ", target);
  if (tensor.rank > 0) absl::StrAppend(&text, ", rank ", tensor.rank, ", scale ", tensor.scale);
  return tensor.detail.empty() ? text : absl::StrCat(text, " (", tensor.detail, ")");
}

std::string TensorTable(const std::vector<InspectedTensor>& tensors, bool all) {
  std::map<Row, int64_t> counts;
  for (const InspectedTensor& tensor : tensors) {
    const std::string name = all || tensor.use == "refused" ? tensor.name : KindOf(tensor.name);
    ++counts[{absl::Utf8SafeCHexEscape(name), NameOf(tensor.dtype), ShapeText(tensor.shape), UseText(tensor, all)}];
  }
  std::vector<Row> rows = {{"count", "tensor", "type", "shape", "maps to"}};
  for (const auto& [row, count] : counts) rows.push_back({std::to_string(count), row[0], row[1], row[2], row[3]});
  return Table(rows);
}

std::string MemoryTable(const Inspection& inspection) {
  std::vector<Row> rows = {{"rank", "weights", "adapter slots", "steps", "KV cache per token"}};
  if (inspection.ranks.front().state_bytes > 0) rows[0].emplace_back("recurrent state");
  for (const InspectedAdapter& adapter : inspection.adapters) rows[0].push_back(Quoted(adapter.name) + " in a slot");
  for (const InspectedRank& rank : inspection.ranks) {
    rows.push_back({std::to_string(rows.size() - 1), BytesText(rank.weight_bytes), BytesText(rank.adapter_bytes),
                    BytesText(inspection.step_bytes), BytesText(rank.kv_bytes_per_token)});
    if (rank.state_bytes > 0) rows.back().push_back(BytesText(rank.state_bytes));
    for (size_t i = 0; i < inspection.adapters.size(); ++i) {
      const int64_t bytes = rank.packed_bytes[i];
      const double share = static_cast<double>(bytes) / static_cast<double>(inspection.adapters[i].bytes);
      rows.back().push_back(bytes == 0 ? "-" : absl::StrFormat("%s (%.1f%%)", BytesText(bytes), 100 * share));
    }
  }
  return Table(rows);
}

Json TensorsJson(const std::vector<InspectedTensor>& tensors) {
  Json list = Json::array();
  for (const InspectedTensor& tensor : tensors) {
    Json item = {{"name", tensor.name}, {"dtype", NameOf(tensor.dtype)}, {"shape", tensor.shape}, {"use", tensor.use}};
    if (!tensor.maps_to.empty()) item["maps_to"] = tensor.maps_to;
    if (!tensor.detail.empty()) item["detail"] = tensor.detail;
    if (tensor.rank > 0) {
      item["rank"] = tensor.rank;
      item["scale"] = tensor.scale;
    }
    list.push_back(std::move(item));
  }
  return list;
}

}  // namespace

std::string InspectionText(const Inspection& inspection, bool all_tensors) {
  std::string text = absl::StrCat("Model: ", inspection.model_type, ", ", inspection.layers, " layers");
  if (inspection.moe_layers > 0)
    absl::StrAppend(&text, " (", inspection.moe_layers, " with ", inspection.experts, " experts)");
  absl::StrAppend(&text, ", ", inspection.parameters, " parameters, kept as ", NameOf(inspection.dtype));
  for (const auto& [format, count] : inspection.packed_parameters) absl::StrAppend(&text, "; ", count, " as ", format);
  absl::StrAppend(&text, "\n",
                  inspection.has_checkpoint ? "" : "There are no weights to read; the config calls for these.\n",
                  TensorTable(inspection.tensors, all_tensors));
  for (const InspectedAdapter& adapter : inspection.adapters) {
    absl::StrAppend(&text, "\nAdapter ", Quoted(adapter.name), ": ", adapter.tensors.size(), " tensors, ",
                    BytesText(adapter.bytes), "\n");
    if (!adapter.tensors.empty()) text += TensorTable(adapter.tensors, all_tensors);
    for (const std::string& warning : adapter.warnings) absl::StrAppend(&text, "  warning: ", warning, "\n");
    if (!adapter.error.empty()) absl::StrAppend(&text, "  refused: ", adapter.error, "\n");
  }
  absl::StrAppend(&text, "\nMemory with tensor parallel ", inspection.tensor_parallel_size, ", data parallel ",
                  inspection.data_parallel_size, inspection.expert_parallel ? ", expert parallel" : "", "\n",
                  MemoryTable(inspection), "Adapters: ", inspection.slots_summary, "\n");
  return text;
}

std::string InspectionJson(const Inspection& inspection) {
  Json json = {{"model_type", inspection.model_type},
               {"layers", inspection.layers},
               {"moe_layers", inspection.moe_layers},
               {"experts", inspection.experts},
               {"parameters", inspection.parameters},
               {"packed_parameters", inspection.packed_parameters},
               {"dtype", NameOf(inspection.dtype)},
               {"tensor_parallel_size", inspection.tensor_parallel_size},
               {"data_parallel_size", inspection.data_parallel_size},
               {"expert_parallel", inspection.expert_parallel},
               {"has_checkpoint", inspection.has_checkpoint},
               {"tensors", TensorsJson(inspection.tensors)},
               {"adapter_slots", inspection.adapter_slots},
               {"adapters", Json::array()}};
  for (size_t i = 0; i < inspection.adapters.size(); ++i) {
    const InspectedAdapter& adapter = inspection.adapters[i];
    Json item = {{"name", adapter.name},
                 {"folder", adapter.folder},
                 {"bytes", adapter.bytes},
                 {"tensors", TensorsJson(adapter.tensors)},
                 {"warnings", adapter.warnings}};
    for (const InspectedRank& rank : inspection.ranks) item["bytes_per_rank"].push_back(rank.packed_bytes[i]);
    if (!adapter.error.empty()) item["error"] = adapter.error;
    json["adapters"].push_back(std::move(item));
  }
  for (const InspectedRank& rank : inspection.ranks) {
    json["ranks"].push_back({{"weight_bytes", rank.weight_bytes},
                             {"adapter_bytes", rank.adapter_bytes},
                             {"step_bytes", inspection.step_bytes},
                             {"kv_bytes_per_token", rank.kv_bytes_per_token},
                             {"state_bytes", rank.state_bytes}});
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace moiety

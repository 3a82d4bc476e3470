#include "eplb/loads_file.h"

#include <algorithm>
#include <utility>

#include "core/files.h"
#include "core/json.h"
#include "core/text.h"
#include "core/utf8.h"
#include "eplb/loads_csv.h"

namespace moiety {
namespace {

// Adds one step's counts, [layers, experts], to `loads`. The first step decides the number of experts.
Status AddJsonCounts(const Json& layers, Loads& loads) {
  if (!layers.is_array() || layers.size() != loads.size())
    return Invalid("a step does not list ", loads.size(), " layers");
  for (size_t layer = 0; layer < loads.size(); ++layer) {
    const Json& counts = layers[layer];
    if (layer == 0 && loads[0].empty()) loads[0].resize(counts.size());
    if (!counts.is_array() || counts.empty() || counts.size() != loads[0].size()) {
      return Invalid("layer ", layer, " is not a list with a count for each expert, as long as the others");
    }
    loads[layer].resize(counts.size());
    for (size_t expert = 0; expert < counts.size(); ++expert) {
      const Json& count = counts[expert];
      if (!count.is_number() || !IsLoad(count.get<double>())) {
        return Invalid("layer ", layer, ", expert ", expert, ": ", Quoted(count.dump()), " is not a count");
      }
      loads[layer][expert] += count.get<double>();
    }
  }
  return OkStatus();
}

// "logical_count" is [layers, experts], or [steps, layers, experts], in which case the steps are summed.
StatusOr<LoadsFile> ParseSglang(std::string_view text) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  const auto counts = json.find("logical_count");
  const auto is_filled_list = [](const Json& value) { return value.is_array() && !value.empty(); };
  if (counts == json.end() || !is_filled_list(*counts) || !is_filled_list(counts->front())) {
    return Invalid("loads in JSON need \"logical_count\", a list of layers, each a list of counts");
  }
  const bool by_step = counts->front().front().is_array();
  Loads all(by_step ? counts->front().size() : counts->size());
  for (size_t step = 0; step < (by_step ? counts->size() : 1); ++step) {
    RETURN_IF_ERROR(AddJsonCounts(by_step ? (*counts)[step] : *counts, all));
  }
  const auto has_load = [](const std::vector<double>& layer) { return std::ranges::max(layer) > 0; };
  const bool any_load = std::ranges::any_of(all, has_load);
  LoadsFile file;
  for (std::vector<double>& layer : all) {
    file.moe_layers.push_back(!any_load || has_load(layer));
    if (file.moe_layers.back()) file.loads.push_back(std::move(layer));
  }
  return file;
}

}  // namespace

StatusOr<LoadsFile> ParseLoads(std::string_view bytes) {
  const StatusOr<std::string_view> text = Utf8Text(bytes);
  if (!text.ok()) {
    return Invalid(text.status().message(),
                   ". Loads are plain CSV or JSON, so export a workbook or a PyTorch file as one of those");
  }
  const size_t start = text->find_first_not_of(" \t\r\n");
  if (start != std::string_view::npos && ((*text)[start] == '{' || (*text)[start] == '[')) return ParseSglang(*text);
  LoadsFile file;
  ASSIGN_OR_RETURN(file.loads, ParseLoadsCsv(*text));
  file.moe_layers.assign(file.loads.size(), true);
  return file;
}

StatusOr<LoadsFile> ReadLoads(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  StatusOr<LoadsFile> file = ParseLoads(bytes);
  if (!file.ok()) return WithContext(file.status(), absl::StrCat("loads ", Quoted(path)));
  return file;
}

}  // namespace moiety

// `moiety bench experts`: takes the shape of an MoE layer from the model's config, and times it with expert_layer.h for
// each batch size and adapter mode.
#include <absl/strings/str_format.h>

#include "bench/expert_layer.h"
#include "bench/kinds.h"
#include "core/log.h"
#include "runtime/models/model.h"
#include "runtime/worker/binding.h"

namespace moiety {

StatusOr<Json> BenchExperts(const BenchOptions& bench, const EngineOptions& options, World& world) {
  if (world.size() > 1) return Invalid("`moiety bench experts` runs on one rank");
  ASSIGN_OR_RETURN(const Binding binding, BindDevice(options, world));
  Backend& backend = *binding.backend;
  ASSIGN_OR_RETURN(const Model model, DeclareModel(options, 0, 1, backend.device().is_gpu()));
  if (model.moe_layers() == 0) return Invalid("`moiety bench experts` needs a model with experts");
  const MoeConfig& moe = model.config.moe;
  ExpertLayerShape shape{model.config.hidden, moe.width, moe.experts, moe.rule.top_k};
  shape.twelve_bits = model.table->compresses();
  for (const Parameter& parameter : model.table->parameters()) {
    if (parameter.experts > 0 && parameter.storage->weight.packed()) shape.format = parameter.format();
  }
  const BackendOptions rounding = {.deterministic = options.deterministic, .fp8_activations = options.fp8_activations};

  ASSIGN_OR_RETURN(Json figures, MeasureCeilings(backend));
  const auto bandwidth = figures["copy_bytes_per_second"].get<double>();
  for (const std::string& mode : bench.mixes.empty() ? std::vector<std::string>{"none"} : bench.mixes) {
    ASSIGN_OR_RETURN(const ExpertAdapters adapters, ParseExpertAdapters(mode));
    for (const int tokens : bench.batch_sizes) {
      shape.fp8_activations = shape.format == WeightFormat::kFp8 && rounding.QuantisesActivations(tokens);
      ASSIGN_OR_RETURN(const ExpertLayerFigures layer, TimeExpertLayer(backend, shape, tokens, adapters));
      const double of_floor = layer.bytes / bandwidth / layer.seconds;
      LogInfo(absl::StrFormat("%d tokens, adapters %s: %.1f us, %.3f of the floor, %.0f TFLOP/s; %.1f distinct experts",
                              tokens, mode, layer.seconds * 1e6, of_floor, layer.flops / layer.seconds / 1e12,
                              layer.distinct_experts));
      figures["runs"].push_back({{"batch_size", tokens},
                                 {"adapters", mode},
                                 {"seconds", layer.seconds},
                                 {"of_floor", of_floor},
                                 {"flops_per_second", layer.flops / layer.seconds},
                                 {"distinct_experts", layer.distinct_experts},
                                 {"relative_error", layer.error}});
    }
  }
  return figures;
}

}  // namespace moiety

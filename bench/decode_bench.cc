// Starts an engine and measures decode on it.
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "bench/decode.h"
#include "bench/kinds.h"
#include "core/log.h"
#include "runtime/adapters/registry.h"
#include "runtime/adapters/store.h"
#include "runtime/models/model.h"

namespace moiety {
namespace {

// What a step must read, if one rank holds the whole model. Packed weights count with their scales.
struct Reads {
  double dense_bytes = 0;
  double expert_bytes = 0;  // Of one expert in every layer.
  int experts = 0;          // Routed, in a layer.
  std::vector<CacheSpec> caches;
  DType activation_dtype = DType::kBF16;

  // For one sequence of `context` tokens. A recurrent state's matrices count as read once and written once.
  double CacheBytes(double context) const {
    double bytes = 0;
    for (const CacheSpec& cache : caches) {
      if (cache.state) {
        bytes += 2.0 * static_cast<double>(cache.state->counts_offset() * SizeOf(DType::kF32));
        continue;
      }
      const double tokens = cache.window > 0 ? std::min<double>(context, cache.window) : context;
      bytes += tokens * static_cast<double>(cache.PageBytes(activation_dtype)) / cache.page_tokens();
    }
    return bytes;
  }
};

StatusOr<Reads> CountReads(EngineOptions options, Backend& backend) {
  options.tensor_parallel_size = options.data_parallel_size = 1;
  options.expert_map.clear();
  ASSIGN_OR_RETURN(const Model model, OpenModel(options, 0, 1, backend.device().is_gpu()));
  const std::string embedding = model.config.names.embedding + ".weight";
  Reads reads{
      .experts = model.config.moe.experts, .caches = model.caches, .activation_dtype = backend.activation_dtype()};
  for (const Parameter& parameter : model.table->parameters()) {
    if (!model.config.tied_embeddings && parameter.name == embedding) continue;
    const int64_t bytes = parameter.total_rows() * parameter.total_cols() * SizeOf(parameter.dtype());
    (parameter.experts > 0 ? reads.expert_bytes : reads.dense_bytes) += static_cast<double>(bytes);
  }
  return reads;
}

StatusOr<Json> MeasureRun(Engine& engine, const DecodeWorkload& workload, const Reads& reads, double bandwidth) {
  ASSIGN_OR_RETURN(const DecodeFigures figures, MeasureDecode(engine, workload));
  const double context = figures.context_tokens / workload.batch_size;
  const double bytes = reads.dense_bytes + reads.expert_bytes * figures.distinct_experts +
                       workload.batch_size * reads.CacheBytes(context);
  const double missed = std::pow(1 - engine.limits().top_k / std::max(1.0, 1.0 * reads.experts), workload.batch_size);
  const double tokens_per_second = workload.batch_size / figures.step_seconds;
  const double of_floor = bytes / bandwidth / figures.step_seconds;
  LogInfo(absl::StrFormat(
      "batch %d: %.1f tokens/s, %.3f ms a step, %.3f of the floor; %.1f distinct experts a layer (uniform: %.1f)",
      workload.batch_size, tokens_per_second, figures.step_seconds * 1e3, of_floor, figures.distinct_experts,
      reads.experts * (1 - missed)));
  return Json{{"batch_size", workload.batch_size},
              {"adapters", workload.adapters},
              {"step_seconds", figures.step_seconds},
              {"tokens_per_second", tokens_per_second},
              {"step_bytes", bytes},
              {"of_floor", of_floor},
              {"context_tokens", context},
              {"distinct_experts", figures.distinct_experts},
              {"uniform_distinct_experts", reads.experts * (1 - missed)},
              {"prefill_tokens_per_second", figures.prefill_tokens_per_second},
              {"mean_logprob_gap", figures.gaps.as_prompt},
              {"mean_logprob_gap_with_swapped_experts", figures.gaps.with_swapped_experts}};
}

StatusOr<Json> MeasureRuns(const BenchOptions& bench, Engine& engine, const Reads& reads, double bandwidth) {
  Json runs = Json::array();
  for (const std::string& mix : bench.mixes.empty() ? std::vector<std::string>{""} : bench.mixes) {
    for (const int batch_size : bench.batch_sizes) {
      const DecodeWorkload workload{batch_size, bench.input_len, bench.output_len, absl::StrSplit(mix, ','),
                                    bench.routed_len};
      ASSIGN_OR_RETURN(Json run, MeasureRun(engine, workload, reads, bandwidth));
      runs.push_back(std::move(run));
    }
  }
  return runs;
}

StatusOr<Json> Lead(const BenchOptions& bench, Worker& worker, AdapterStore& adapters, Json figures) {
  const std::unique_ptr<Executor> executor = worker.Lead();
  ASSIGN_OR_RETURN(const Reads reads, CountReads(worker.options(), worker.backend()));
  Engine engine(worker.limits(), {.enable_prefix_caching = worker.options().enable_prefix_caching}, *executor);
  ASSIGN_OR_RETURN(const std::unique_ptr<AdapterRegistry> registry, AdapterRegistry::Attach(adapters, engine));
  StatusOr<Json> runs;
  std::thread client([&] {
    runs = MeasureRuns(bench, engine, reads, figures["copy_bytes_per_second"].get<double>());
    engine.Stop();
  });
  engine.Run();
  client.join();
  ASSIGN_OR_RETURN(figures["runs"], std::move(runs));
  return figures;
}

}  // namespace

StatusOr<Json> BenchDecode(const BenchOptions& bench, const EngineOptions& options, World& world) {
  if (options.enable_eplb) return Invalid("`moiety bench decode` does not balance experts; leave out --enable-eplb");
  if (options.suffix_tokens > 0) return Invalid("`moiety bench drafts` measures suffix drafts; `decode` runs without");
  EngineOptions undrafted = options;  // The floor is that of a step with one row for each sequence.
  undrafted.suffix_tokens = 0;
  ASSIGN_OR_RETURN(const std::unique_ptr<Worker> worker, Worker::Load(undrafted, world));
  StatusOr<Json> ceilings = world.rank() == 0 ? MeasureCeilings(worker->backend()) : Json();
  RETURN_IF_ERROR(world.Agree(ceilings.status()));
  ASSIGN_OR_RETURN(const std::unique_ptr<AdapterStore> adapters, AdapterStore::Create(*worker));
  AddSwapExperts(*worker);
  RETURN_IF_ERROR(worker->Start());
  if (world.rank() == 0) return Lead(bench, *worker, *adapters, *std::move(ceilings));
  worker->Follow();
  return Json();
}

}  // namespace moiety

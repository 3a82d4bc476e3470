#include "runtime/inspect/step_memory.h"

#include <numeric>

#include "kernels/decompression_bytes.h"
#include "parallel/hosts.h"
#include "parallel/token_exchange.h"
#include "runtime/balance/expert_memory.h"
#include "runtime/worker/sizing.h"
#include "runtime/worker/step_outputs.h"

namespace moiety {
namespace {

constexpr int kUsualRanksPerHost = 8;
// For what is small or does not grow with a step: inputs, page tables, the inboxes of collectives, and the kernels'
// workspaces and partial sums.
constexpr int64_t kOtherBytes = int64_t{256} << 20;

// What ForwardPass holds: activations, rotary tables, logits, penalty counts and results.
int64_t PassBytes(const Model& model, const EngineLimits& limits, DType dtype) {
  const DraftHead* head = model.draft_head.get();
  const int64_t rows = limits.max_num_batched_tokens;
  Arena arena;
  LayerBuffers buffers;
  StepOutputs outputs;
  buffers.Plan(head != nullptr ? head->buffers() : model.decoder->buffers(), limits.max_model_len, rows, arena);
  outputs.Plan(limits, arena);
  int64_t activations = model.decoder->ScratchBytes(rows, dtype);
  if (head != nullptr) {
    activations = std::max(activations, head->ScratchBytes(rows, dtype)) +
                  rows * head->carry_width() * SizeOf(head->carry_dtype(dtype));
  }
  const int64_t head_rows = limits.most_decode_rows();
  const int64_t logits = head_rows * (model.decoder->vocabulary().workspace_per_row() + model.config.hidden);
  return arena.bytes() + activations + 4 * (logits + int64_t{limits.max_num_seqs} * limits.vocab_size);
}

// The kernels' scratch memory for the experts of `rows` tokens, if all their routes lead to this rank.
int64_t ExpertBytes(const Model& model, const ExchangeOptions& exchange, int64_t rows, int max_lora_rank) {
  const Topology& topology = model.table->topology();
  const int64_t width = CeilDiv(model.config.moe.width, topology.expert_parallel ? 1 : topology.tp_size);
  const int64_t routes = rows * exchange.routes_per_row;
  const int64_t products = 2 * routes * (width + exchange.hidden);
  const int64_t prepared = 2 * std::max(rows * exchange.hidden, routes * width);  // Inputs, for packed weights.
  const int64_t shrunk = routes * 2 * max_lora_rank * (4 + 2);
  return products + prepared + shrunk;
}

// The kernels' scratch memory for the other sublayers. Latent attention takes the most, and its minimum also covers
// dequantising a dense weight.
int64_t DenseBytes(const Model& model, int64_t rows) {
  int64_t values = 0;
  for (const LayerConfig& layer : model.config.layers) {
    if (const auto* mla = std::get_if<MlaConfig>(&layer.attention))
      values = std::max(values, int64_t{mla->heads} * (mla->latent_dim + mla->rope.width()));
    if (const auto* mlp = std::get_if<MlpConfig>(&layer.feed_forward)) values = std::max<int64_t>(values, mlp->width);
  }
  return std::max(2 * rows * std::max<int64_t>(values / model.table->topology().tp_size, model.config.hidden),
                  kLeastDecompressionBytes);
}

}  // namespace

StatusOr<int64_t> StepBytes(const EngineOptions& options, const Model& model, int max_lora_rank, bool on_gpu) {
  const Topology& topology = model.table->topology();
  ASSIGN_OR_RETURN(const EngineLimits limits, ChooseLimits(options, model, on_gpu));
  ASSIGN_OR_RETURN(const int asked, RanksPerHostFromEnvironment());
  int64_t bytes = kOtherBytes + PassBytes(model, limits, on_gpu ? DType::kBF16 : DType::kF32);
  int64_t kernel_bytes = DenseBytes(model, limits.max_num_batched_tokens);
  if (limits.moe_layers > 0) {
    const int ranks = topology.ranks();
    const int ranks_per_host = std::gcd(ranks, asked > 0 ? asked : std::min(ranks, kUsualRanksPerHost));
    const ExchangeOptions chosen = ChooseExchange(options, model, limits, ranks_per_host, on_gpu);
    const TokenExchange exchange(chosen, topology);
    bytes += exchange.shared_bytes() + exchange.private_bytes();
    if (const auto head = ChooseSplitHead(options, model, ranks_per_host); head && exchange.shared_bytes() > 0) {
      const SplitProduct split(*head, topology, ranks_per_host);
      bytes += split.shared_bytes() + split.private_bytes();
    }
    kernel_bytes = std::max(kernel_bytes, ExpertBytes(model, chosen, exchange.plan().chunk_rows(), max_lora_rank));
  }
  if (options.enable_eplb) bytes += MoveBufferBytes(*model.table) + MoveBytesPerStep(options, *model.table);
  return bytes + kernel_bytes;
}

}  // namespace moiety

#include "runtime/weights/loader.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "core/log.h"
#include "core/progress.h"
#include "core/text.h"

namespace moiety {
namespace {

constexpr int64_t kBlockBytes = 8 << 20;

// Compares values rather than bytes, since the two copies of a tied weight may differ in type.
bool SameValues(const HostTensor& a, const HostTensor& b) {
  constexpr int64_t kBlock = 4096;
  std::array<float, kBlock> left{};
  std::array<float, kBlock> right{};
  for (int64_t at = 0; at < a.elements(); at += kBlock) {
    const int64_t count = std::min(kBlock, a.elements() - at);
    Convert(a.data + at * SizeOf(a.dtype), a.dtype, left.data(), DType::kF32, count);
    Convert(b.data + at * SizeOf(b.dtype), b.dtype, right.data(), DType::kF32, count);
    if (!std::equal(left.begin(), left.begin() + count, right.begin())) return false;
  }
  return true;
}

struct Block {
  const Cut* cut = nullptr;
  Range rows;  // Within the cut.
};

Status WriteBlock(const Block& block, Device& device, std::vector<char>& staging) {
  const View live = block.cut->region.live.Rows(block.rows.begin, block.rows.size);
  if (!device.is_gpu()) return ReadCut(*block.cut, block.rows.begin, live);
  staging.resize(std::max<size_t>(staging.size(), live.bytes()));
  const View host = View::Dense(staging.data(), live.dtype, live.rows, live.cols);
  RETURN_IF_ERROR(ReadCut(*block.cut, block.rows.begin, host));
  return device.Transfer(host, live);
}

}  // namespace

StatusOr<std::vector<Cut>> PlanCuts(const ParameterTable& table, const std::vector<HostTensor>& tensors, bool whole,
                                    std::vector<std::string>* skipped) {
  Coverage coverage(table);
  std::vector<Cut> cuts;
  std::map<int, const HostTensor*> given;  // The first tensor for each dense parameter. A second is a tied copy.
  for (const HostTensor& tensor : tensors) {
    ASSIGN_OR_RETURN(const Resolution resolution, table.Resolve(tensor.name, tensor.dtype, tensor.shape));
    RETURN_IF_ERROR(coverage.Add(tensor.name, resolution));
    if (skipped != nullptr && !resolution.skipped.empty() && std::ranges::count(*skipped, resolution.skipped) == 0) {
      skipped->push_back(resolution.skipped);
    }
    for (const Piece& piece : resolution.pieces) {
      const Parameter& parameter = table.parameters()[piece.parameter];
      if (parameter.experts == 0 && !given.emplace(piece.parameter, &tensor).second) {
        const HostTensor& twin = *given[piece.parameter];
        if (SameValues(twin, tensor)) continue;
        return Invalid("tensors ", Quoted(twin.name), " and ", Quoted(tensor.name),
                       " differ, but tie_word_embeddings says that they are one");
      }
      const Parameter* codes = parameter.role == Role::kScales ? &table.parameters()[parameter.partner] : &parameter;
      for (const Region& region : table.Regions(piece.parameter, piece.expert)) {
        cuts.push_back({&tensor, piece, region, &parameter, piece.quantise ? codes : nullptr});
      }
    }
  }
  if (whole) RETURN_IF_ERROR(coverage.RequireAll());
  return cuts;
}

Status WriteCuts(const std::vector<Cut>& cuts, Device& device, int threads,
                 const std::function<void(int64_t)>& progress) {
  std::vector<Block> blocks;
  for (const Cut& cut : cuts) {
    const View& live = cut.region.live;
    const int64_t rows = std::max<int64_t>(1, kBlockBytes / live.Rows(0, 1).bytes());
    for (int64_t row = 0; row < live.rows; row += rows)
      blocks.push_back({&cut, {row, std::min(rows, live.rows - row)}});
  }

  std::atomic<size_t> next = 0;
  std::mutex mutex;
  Status result;
  const auto work = [&] {
    std::vector<char> staging;
    for (size_t i = next++; i < blocks.size(); i = next++) {
      const Status status = WriteBlock(blocks[i], device, staging);
      const std::lock_guard lock(mutex);
      result.Update(status);
      if (!result.ok()) return;
      if (progress) progress(blocks[i].cut->region.live.Rows(0, blocks[i].rows.size).bytes());
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (int i = 1; i < threads; ++i) helpers.emplace_back(work);
    work();
  }
  return result;
}

Status CheckCheckpoint(const ParameterTable& table, const TensorSet& checkpoint) {
  Coverage coverage(table);
  for (const HostTensor& tensor : checkpoint.tensors) {
    ASSIGN_OR_RETURN(const Resolution resolution, table.ResolveStored(tensor));
    RETURN_IF_ERROR(coverage.Add(tensor.name, resolution));
  }
  return coverage.RequireAll();
}

Status LoadCheckpoint(const ParameterTable& table, const TensorSet& checkpoint, Device& device, int threads) {
  std::vector<std::string> skipped;
  ASSIGN_OR_RETURN(const std::vector<Cut> cuts, PlanCuts(table, checkpoint.tensors, /*whole=*/true, &skipped));
  for (const std::string& rule : skipped) LogInfo("skipping ", rule);

  int64_t bytes = 0;
  for (const Cut& cut : cuts) bytes += cut.region.live.bytes();
  Progress progress(bytes);
  return WriteCuts(cuts, device, threads, [&progress](int64_t done) {
    progress.Advance(done);
    if (progress.LineDue()) LogInfo("loading weights: ", progress.percent(), "%");
  });
}

}  // namespace moiety

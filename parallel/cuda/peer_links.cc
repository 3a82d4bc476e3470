#include "parallel/cuda/peer_links.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>

#include "core/log.h"
#include "kernels/cuda/virtual_memory.h"
#include "kernels/gpus.h"
#include "kernels/noise.h"
#include "parallel/cuda/peer_trial_kernel.h"
#include "parallel/wait.h"

namespace moiety {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Whether this rank's GPU lacks NVLink to one of `gpus` that it can see. CUDA tells that only by the link's atomics,
// which PCIe does not have.
bool LacksNvlink(const Device& device, const std::set<std::string>& gpus) {
  const std::vector<VisibleGpu> visible = ListGpus().value_or(std::vector<VisibleGpu>());
  const auto own = static_cast<int>(std::ranges::find(visible, device.id(), &VisibleGpu::id) - visible.begin());
  for (int peer = 0; peer < std::ssize(visible); ++peer) {
    if (peer == own || !gpus.contains(visible[peer].id)) continue;
    int atomics = 1;
    cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, own, peer);
    if (atomics == 0) return true;
  }
  return false;
}

Status CheckSettings(const Device& device, const std::set<std::string>& gpus) {
  if (Variable("NCCL_P2P_DISABLE") == "1") return absl::FailedPreconditionError("NCCL_P2P_DISABLE is 1");
  if (const std::string level = Variable("NCCL_P2P_LEVEL"); level == "LOC" || level == "0") {
    return absl::FailedPreconditionError(absl::StrCat("NCCL_P2P_LEVEL is ", level));
  }
  if (gpus.size() > 2 && LacksNvlink(device, gpus)) {
    return absl::FailedPreconditionError("the GPUs are not all joined by NVLink");
  }
  return OkStatus();
}

// What member `from` writes for member `to`.
std::string TrialBytes(int from, int to) {
  std::string bytes(kPeerTrialBytes, '\0');
  for (int i = 0; i < kPeerTrialBytes; ++i) bytes[i] = static_cast<char>(RandomBits(from * 1024 + to, i) | 1);
  return bytes;
}

}  // namespace

bool MayUsePeerLinks(World& world, const Device& device, const std::vector<int>& members) {
  const std::vector<std::string> ids = world.AllGather(device.id());
  std::set<std::string> gpus;
  for (const int member : members) gpus.insert(ids[member]);
  const Status allowed = world.Agree(CheckSettings(device, gpus));
  if (!allowed.ok()) LogInfo("NCCL is used in place of peer memory: ", allowed.message());
  return allowed.ok();
}

Status TryPeerLinks(World& world, Device& device, int member, std::span<char* const> buffers) {
  const auto members = static_cast<int>(buffers.size());
  const StatusOr<Buffer> memory = device.AllocateHost(int64_t{members} * kPeerTrialBytes);
  RETURN_IF_ERROR(world.Agree(memory.status()));
  const auto on_host = [&](int peer) { return static_cast<char*>(memory->get()) + peer * kPeerTrialBytes; };
  const auto in_buffer = [&](int from, int to) { return buffers[to] + from * kPeerTrialBytes; };
  // Makes the copy that `ends` gives for each peer, and waits until every rank has.
  const auto copy_all = [&](const auto& ends) {
    Status status;
    for (int peer = 0; peer < members; ++peer) {
      const auto [from, to] = ends(peer);
      status.Update(
          cuda::CudaStatus(LaunchTrialCopy(from, to, kPeerTrialBytes, static_cast<cudaStream_t>(device.stream())),
                           "trying a peer link"));
    }
    status.Update(Synchronize(device, world));
    return world.Agree(status);
  };
  const auto expect = [&](const char* verb, const auto& wanted) {
    int peer = 0;
    while (peer < members && std::string(on_host(peer), kPeerTrialBytes) == wanted(peer)) ++peer;
    std::memset(on_host(0), 0, buffers.size() * kPeerTrialBytes);
    return world.Agree(peer == members
                           ? OkStatus()
                           : absl::DataLossError(absl::StrCat(
                                 "a trial ", verb, " another GPU gave wrong data; turn off PCIe ACS and the ",
                                 "IOMMU, or set NCCL_P2P_DISABLE=1")));
  };

  for (int peer = 0; peer < members; ++peer) std::ranges::copy(TrialBytes(member, peer), on_host(peer));
  RETURN_IF_ERROR(copy_all([&](int peer) { return std::pair(on_host(peer), in_buffer(member, peer)); }));
  RETURN_IF_ERROR(copy_all([&](int peer) { return std::pair(in_buffer(peer, member), on_host(peer)); }));
  RETURN_IF_ERROR(expect("write from", [&](int peer) { return TrialBytes(peer, member); }));
  RETURN_IF_ERROR(copy_all([&](int peer) { return std::pair(in_buffer(member, peer), on_host(peer)); }));
  RETURN_IF_ERROR(expect("read from", [&](int peer) { return TrialBytes(member, peer); }));
  return copy_all([&](int peer) { return std::pair(on_host(peer), in_buffer(peer, member)); });
}

}  // namespace moiety

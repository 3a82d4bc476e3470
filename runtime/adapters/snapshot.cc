#include "runtime/adapters/snapshot.h"

#include <algorithm>

#include "core/shared_file.h"
#include "core/view.h"
#include "core/wire.h"

namespace moiety {
namespace {

constexpr int64_t kAlignment = 64;

struct Announcement {
  int64_t bytes = 0;
  SharedFileAddress address;  // Set by each host's first rank, which makes the copy.
};

Status CopyInto(const std::vector<HostTensor>& tensors, const std::vector<int64_t>& offsets,
                std::unique_ptr<SharedFile>& file) {
  ASSIGN_OR_RETURN(file, SharedFile::Create());
  RETURN_IF_ERROR(file->Grow(offsets.back()));
  for (size_t i = 0; i < tensors.size(); ++i)
    RETURN_IF_ERROR(file->Write(offsets[i], tensors[i].data, tensors[i].bytes()));
  return file->Seal();
}

}  // namespace

StatusOr<TensorSet> Snapshot(TensorSet mapped, World& world) {
  std::vector<int64_t> offsets = {0};
  for (const HostTensor& tensor : mapped.tensors)
    offsets.push_back(offsets.back() + RoundUp(tensor.bytes(), kAlignment));
  const int leader = world.host_leaders()[world.rank()];
  std::unique_ptr<SharedFile> file;
  RETURN_IF_ERROR(world.Agree(world.rank() == leader ? CopyInto(mapped.tensors, offsets, file) : OkStatus()));

  const std::vector<std::string> all =
      world.AllGather(wire::Encode(Announcement{offsets.back(), file ? file->address() : SharedFileAddress{}}));
  for (const std::string& theirs : all) {
    if (wire::Decode<Announcement>(theirs).bytes == offsets.back()) continue;
    return Invalid("the ranks see different files; is it still being written?");
  }
  StatusOr<std::shared_ptr<const std::byte>> memory = MapSharedFile(wire::Decode<Announcement>(all[leader]).address);
  RETURN_IF_ERROR(world.Agree(memory.status()));
  for (size_t i = 0; i < mapped.tensors.size(); ++i) mapped.tensors[i].data = memory->get() + offsets[i];
  mapped.owners = {*std::move(memory)};
  return mapped;
}

}  // namespace moiety
